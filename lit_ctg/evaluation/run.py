"""From files of generations to a report."""

import logging
from collections.abc import Sequence
from pathlib import Path

from lit_ctg.data.source import Reading
from lit_ctg.errors import require
from lit_ctg.evaluation.comparison import Comparison, compare, metrics_for
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.evaluation.ratings import rating_metrics
from lit_ctg.evaluation.report import write_report
from lit_ctg.evaluation.systems import attach_references, read_systems
from lit_ctg.models.hardware import Placement

log = logging.getLogger(__name__)


def evaluate(
    inputs: Sequence[Path],
    output: Path | None,
    options: Evaluation,
    reading: Reading,
    placement: Placement,
    baseline: str | None,
    group_by: Sequence[str],
    ratings: Sequence[Path],
) -> Comparison:
    systems = read_systems(inputs, reading)
    if options.references:
        attach_references(systems, options.references)
    metrics = metrics_for(systems, options, placement) | rating_metrics(ratings, systems)
    if output and "perplexity" in metrics and any(metric.is_control for metric in metrics.values()):
        require("matplotlib", "evaluate")
    comparison = compare(systems, metrics, baseline, group_by)
    if output:
        write_report(comparison, output)
    for system in systems:
        for metric, count in comparison.unscored.get(system.name, {}).items():
            log.warning("%s: %s could not score %s texts", system.name, metric, count)
    for omission in dict.fromkeys(omission for system in systems for omission in system.skipped):
        log.warning("Skipped %s", omission)
    return comparison
