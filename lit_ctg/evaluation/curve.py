"""Control against perplexity, as a chart with a line for each input file."""

import io
import re
from itertools import cycle

from lit_ctg.errors import require
from lit_ctg.evaluation.comparison import Comparison
from lit_ctg.evaluation.figures import drawing


def control_metric(comparison: Comparison) -> str | None:
    names = [name for name, metric in comparison.metrics.items() if metric.is_control]
    return min(names, key=lambda name: (name != "held_out_judge", name == "training_scorer"), default=None)


def curve(comparison: Comparison) -> str | None:
    """SVG, or None where the comparison lacks one of the two."""
    control = control_metric(comparison)
    if control is None or "perplexity" not in comparison.metrics:
        return None
    ticker = require("matplotlib.ticker", "evaluate")
    with drawing() as figure:
        axes, lines = figure.subplots(), {}
        for file, marker in zip(dict.fromkeys(system.file for system in comparison.systems), cycle("os^DvPX*h")):
            points = [
                (system.strength, comparison.values[system.name])
                for system in comparison.systems
                if system.file == file
            ]
            drawn = [(at, values["perplexity"].value, values[control]) for at, values in points]
            drawn = [(at, x, y) for at, x, y in drawn if x is not None and y.value is not None]
            (lines[file],) = axes.plot([x for _, x, _ in drawn], [y.value for _, _, y in drawn], marker=marker)
            for strength, x, y in drawn:
                colour = lines[file].get_color()
                if y.low is not None:
                    axes.vlines(x, y.low, y.high, color=colour, alpha=0.25)
                if strength is not None and len(drawn) > 1:
                    axes.annotate(f"{strength:g}", (x, y.value), (5, -9), textcoords="offset points", color=colour)
        axes.set(xscale="log", xlabel="perplexity (lower is more fluent)", ylabel=control.replace("_", " "))
        low, high = axes.get_xlim()
        axes.set_xlim(low / 1.1, high * 1.1)  # so that a difference within the noise does not fill the chart
        for set_formatter in (axes.xaxis.set_major_formatter, axes.xaxis.set_minor_formatter):
            set_formatter(ticker.LogFormatter(labelOnlyBase=False, minor_thresholds=(2, 0.7)))
        axes.grid(which="both", alpha=0.2)
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(lines.values(), lines.keys(), loc="outside right upper", frameon=False)
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return re.sub(r"^.*?(?=<svg)", "", svg.getvalue(), count=1, flags=re.DOTALL)
