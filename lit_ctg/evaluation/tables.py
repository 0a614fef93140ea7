"""A comparison as tables of text, CSV and LaTeX."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

from lit_ctg.evaluation.comparison import Comparison
from lit_ctg.evaluation.statistics import Estimate

LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
}
LATEX |= {mark: f"\\{mark}" for mark in "&%$#_{}"} | {"[": "{[}", "]": "{]}", "*": "{*}"}


def number(value: float | None, sign: str = "") -> str:
    return "n/a" if value is None else f"{value:{sign}.{3 if abs(value) < 5 else 1}{'f' if abs(value) < 1e6 else 'e'}}"


def with_interval(estimate: Estimate) -> str:
    bounds = "" if estimate.low is None else f" [{number(estimate.low)}, {number(estimate.high)}]"
    return number(estimate.value) + bounds


def extra_columns(comparison: Comparison) -> dict[str, list[Any]]:
    """Counts, which are always shown, and times where there are any."""
    systems = comparison.systems
    columns: dict[str, list[Any]] = {name: [system.counts[name] for system in systems] for name in systems[0].counts}
    times = [system.milliseconds_per_token for system in systems]
    return columns | ({"ms_per_token": [time and round(time, 2) for time in times]} if any(times) else {})


def summary(comparison: Comparison) -> list[list[str]]:
    """A header, and a row for each system."""
    extras = extra_columns(comparison)
    rows = [["system", *comparison.metrics, *extras]]
    for at, system in enumerate(comparison.systems):
        cells = [with_interval(comparison.values[system.name][metric]) for metric in comparison.metrics]
        rows.append(
            [system.name, *cells, *("n/a" if column[at] is None else str(column[at]) for column in extras.values())]
        )
    return rows


def as_latex(comparison: Comparison) -> str:
    """For the booktabs package."""
    header, *rows = (
        " & ".join(cell.translate(str.maketrans(LATEX)) for cell in row) + r" \\" for row in summary(comparison)
    )
    columns = "l" + "r" * (len(summary(comparison)[0]) - 1)
    lines = [
        rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        header,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def spreadsheet(rows: Iterable[Sequence[Any]]) -> str:
    """CSV that a spreadsheet opens as UTF-8, and in which no text is taken for a formula."""

    def inert(cell: Any) -> Any:
        return (
            f"'{cell}"
            if isinstance(cell, str) and re.match(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]", cell)
            else cell
        )

    file = io.StringIO()
    csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(inert, row) for row in rows)
    return "\ufeff" + file.getvalue()


def as_csv(comparison: Comparison) -> str:
    """All rows first, and then each group."""
    extras, metrics = extra_columns(comparison), comparison.metrics
    rows: list[list[Any]] = [
        ["system", "group", *(f"{name}{part}" for name in metrics for part in ("", "_low", "_high")), *extras]
    ]
    for group, table in {"all": comparison.values, **comparison.groups}.items():
        for at, system in enumerate(comparison.systems):
            if system.name in table:
                figures = [figure for name in metrics for figure in table[system.name].get(name, Estimate(None))]
                counts = [column[at] if group == "all" else None for column in extras.values()]
                rows.append([system.name, group, *figures, *counts])
    return spreadsheet(rows)
