"""Scoring several systems under several metrics."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
from tqdm import tqdm

from lit_ctg.data.filters import as_label
from lit_ctg.errors import UserError, unknown
from lit_ctg.evaluation.aims import POSITIVE, aim_of, fitted
from lit_ctg.evaluation.base import Stats, TextMetric, is_scorable
from lit_ctg.evaluation.catalogue import make_metrics
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.evaluation.statistics import Estimate, Sample, difference, estimate
from lit_ctg.evaluation.systems import System, prompt_key
from lit_ctg.files import digest
from lit_ctg.generation.prompts import Result
from lit_ctg.models.hardware import Placement
from lit_ctg.scoring.rewards import Reward

log = logging.getLogger(__name__)
FLUENCY_MODEL = "openai-community/gpt2-large"
MAX_GROUPS = 100
Scored = list[tuple[Result, Stats]]
Table = dict[str, dict[str, Estimate]]  # system: metric: estimate


@dataclass
class Comparison:
    systems: list[System]
    baseline: System
    metrics: dict[str, TextMetric]
    values: Table = field(default_factory=lambda: defaultdict(dict))
    differences: Table = field(default_factory=lambda: defaultdict(dict))
    paired_prompts: dict[str, int] = field(default_factory=dict)  # the fewest under any metric
    unscored: dict[str, dict[str, int]] = field(default_factory=lambda: defaultdict(dict))
    groups: dict[str, Table] = field(default_factory=lambda: defaultdict(lambda: defaultdict(dict)))

    def over_seeds(self) -> dict[str, dict[str, Any]]:
        """Mean and standard deviation over systems whose names differ only in `seed` and a number."""
        families = defaultdict(list)
        for name, values in self.values.items():
            families[re.sub(r"[-_. ]?seed[-_=]?\d+", "", name, flags=re.IGNORECASE)].append(values)
        summary: dict[str, dict[str, Any]] = defaultdict(dict)
        for family, members in families.items():
            for metric in self.metrics:
                numbers = [value for values in members if (value := values[metric].value) is not None]
                if len(numbers) > 1:
                    summary[family][metric] = {
                        "mean": np.mean(numbers),
                        "sd": np.std(numbers, ddof=1),
                        "seeds": len(numbers),
                    }
        return dict(summary)


def metrics_for(systems: Sequence[System], options: Evaluation, placement: Placement) -> dict[str, TextMetric]:
    """What the user left open comes from the settings saved beside the inputs."""
    saved = [system.settings.get("rewards") or [system.settings.get("reward")] for system in systems]
    rewards = [Reward.stored(reward) for of_system in saved for reward in of_system if reward]
    labels = {label.casefold() for system in systems if (label := system.settings.get("label"))}
    scorers = {
        reward.classifier if reward.is_one_class else f"{reward.kind} {digest(reward.saved())[:6]}"
        for reward in rewards
    }
    for name, found, users in (
        ("label", labels, ("training_scorer", "held_out_judge")),
        ("scorer", scorers, ("training_scorer",)),
    ):
        if len(found) > 1 and not getattr(options, name) and set(users) & set(options.metrics):
            raise UserError(f"The inputs were made with different {name}s: {', '.join(sorted(found))}. Give --{name}.")
    aims = [aim_of(reward, None) for reward in rewards] or [aim_of(None, label) for label in labels]
    if not any(system.settings for system in systems):
        aims = [POSITIVE]
        if not options.label and {"training_scorer", "held_out_judge"} & set(options.metrics):
            log.warning("The inputs do not say what they aim at, so positive sentiment is judged. See --label.")
    controls = {result.control.strip().casefold() for system in systems for result in system.results if result.control}
    if not (options.topics or options.word_lists):
        options = options.replace(topics=sorted(control for control in controls if "," not in control))
        aims = [aim._replace(judge=None) if aim.judge == "nearest_topic" and len(controls) < 2 else aim for aim in aims]
    if not any(aim.label for aim in aims) and (options.scorer or options.judge != Evaluation().judge):
        options = options.replace(label=options.label or next(iter(labels), None))
    models = cache(lambda kind, name: kind(name, placement=placement))
    return make_metrics(fitted(options, aims, rewards, FLUENCY_MODEL), models, rewards)


def compare(
    systems: list[System], metrics: dict[str, TextMetric], baseline: str | None = None, group_by: Sequence[str] = ()
) -> Comparison:
    """The baseline is the named system, or the first at strength 0, or the first."""
    by_name = {system.name: system for system in systems}
    if baseline is not None and baseline not in by_name:
        raise unknown("system", baseline, by_name)
    reference = by_name[baseline] if baseline else next((s for s in systems if s.strength == 0), systems[0])
    comparison = Comparison(systems, reference, metrics)
    texts = {system.name: _with_rivals(system, reference if len(systems) > 1 else None) for system in systems}
    _check(texts, metrics, group_by)
    for judge in dict.fromkeys(metric.judge for metric in metrics.values()):  # one model in memory at a time
        for name, metric in metrics.items():
            if metric.judge is judge:
                log.info("Scoring %s", name + (f" with {judge.name}" if judge else ""))
                progress = tqdm(texts.items(), unit="system", leave=False, delay=2, disable=None)
                scored = {system: metric.scored(results, cached=True) for system, results in progress}
                _record(comparison, name, scored, group_by)
        if judge:
            judge.unload()
    return comparison


def _with_rivals(system: System, baseline: System | None) -> list[Result]:
    """The scorable results, each with the baseline's text for its prompt."""
    results = list(filter(is_scorable, system.results))
    if baseline is None:
        return results
    rivals: dict[Any, dict[Any, str]] = defaultdict(dict)
    for result in filter(is_scorable, baseline.results if baseline is not system else []):
        rivals[prompt_key(result)][str(result.sample)] = result.text

    def rival(result: Result) -> str | None:
        texts = rivals[prompt_key(result)]
        return texts.get(str(result.sample), next(iter(texts.values()), None))

    return [replace(result, columns={**result.columns, "rival": rival(result)}) for result in results]


def _group(result: Result, column: str) -> str:
    return f"{column} = {as_label(result.as_dict().get(column)) or '(none)'}"


def _check(texts: dict[str, list[Result]], metrics: dict[str, TextMetric], group_by: Sequence[str]) -> None:
    """Before any model is loaded."""
    results = [result for results in texts.values() for result in results]
    if not results:
        raise UserError("Every text is empty or failed, so there is nothing to score. Check --text_column.")
    for name, metric in metrics.items():
        if not sum(metric.read(result) is not None for result in results):
            raise UserError(f"No row can be scored by {name}. It needs {metric.needs}.")
    columns = {name for result in results for name in result.as_dict()}
    for column in group_by:
        if column not in columns:
            raise unknown("column", column, columns)
        if len({_group(result, column) for result in results}) > MAX_GROUPS:
            raise UserError(f"{column} has more than {MAX_GROUPS} values. Group by a column with fewer.")


def _sample(scored: Scored) -> Sample:
    return Sample([(prompt_key(result), stats) for result, stats in scored])


def _record(comparison: Comparison, name: str, scored: dict[str, Scored], group_by: Sequence[str]) -> None:
    metric, baseline = comparison.metrics[name], _sample(scored[comparison.baseline.name])
    for system in comparison.systems:
        own, sample = scored[system.name], _sample(scored[system.name])
        comparison.values[system.name][name] = estimate(metric, sample)
        if missing := sum(map(is_scorable, system.results)) - len(own):
            comparison.unscored[system.name][name] = missing
        if system is not comparison.baseline:
            comparison.differences[system.name][name], paired = difference(metric, sample, baseline)
            if paired:
                comparison.paired_prompts[system.name] = min(paired, comparison.paired_prompts.get(system.name, paired))
        groups: dict[str, Scored] = defaultdict(list)
        for column in group_by:
            for result, stats in own:
                groups[_group(result, column)].append((result, stats))
        for group, members in sorted(groups.items()):
            comparison.groups[group][system.name][name] = estimate(metric, _sample(members))
