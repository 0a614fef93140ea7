"""The files that `evaluate` writes."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import jinja2

from lit_ctg.evaluation import legend, tables, tuning
from lit_ctg.evaluation.comparison import Comparison, Table
from lit_ctg.evaluation.curve import control_metric, curve
from lit_ctg.evaluation.systems import prompt_key
from lit_ctg.files import write_json, write_text
from lit_ctg.generation.prompts import Result

SAMPLE_PROMPTS = 12


def as_plain(table: Table, comparison: Comparison) -> dict[str, Any]:
    return {
        system: {metric: values[metric]._asdict() for metric in comparison.metrics if metric in values}
        for system, values in table.items()
    }


def _samples(comparison: Comparison) -> list[tuple[Result, dict[str, Result]]]:
    """The first prompts that the most systems have: a rule, so that nobody picks the good ones."""
    by_prompt: dict[Any, dict[str, Result]] = defaultdict(dict)
    for system in comparison.systems:
        for result in system.results:
            by_prompt[prompt_key(result)].setdefault(system.name, result)
    chosen = sorted(by_prompt.values(), key=lambda texts: -len(texts))[:SAMPLE_PROMPTS]
    return [(next(iter(texts.values())), texts) for texts in chosen]


def write_report(comparison: Comparison, folder: Path) -> None:
    details = {
        "judges": {name: metric.settings() for name, metric in comparison.metrics.items()},
        "systems": {
            system.name: system.counts
            | {
                "unscored": comparison.unscored.get(system.name, {}),
                "skipped": system.skipped,
                "settings": system.settings,
            }
            for system in comparison.systems
        },
        "baseline": comparison.baseline.name,
        "differences": as_plain(comparison.differences, comparison),
        "paired_prompts": comparison.paired_prompts,
        "seeds": comparison.over_seeds(),
        "groups": {group: as_plain(table, comparison) for group, table in comparison.groups.items()},
    }
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("lit_ctg.evaluation", "."), autoescape=True, trim_blocks=True
    )
    chart = curve(comparison)
    page = pages.get_template("report.html").render(
        comparison=comparison,
        details=details,
        extras=tables.extra_columns(comparison),
        number=tables.number,
        chart=chart,
        control=control_metric(comparison),
        meanings=legend.meanings(comparison),
        choices=legend.choices(comparison),
        tuning=tuning,
        samples=_samples(comparison),
    )
    write_json(folder / "details.json", details)
    write_json(folder / "metrics.json", as_plain(comparison.values, comparison))
    write_text(folder / "table.csv", tables.as_csv(comparison))
    write_text(folder / "table.tex", tables.as_latex(comparison))
    write_text(folder / "report.html", page)
    if chart:
        write_text(folder / "curve.svg", chart)
    else:
        (folder / "curve.svg").unlink(missing_ok=True)  # an earlier report's
