"""What fewer bits gain in speed, and cost in control and fluency."""

from functools import partial

import lit_ctg
from lit_ctg.data.prompts import read_prompts
from lit_ctg.data.source import Reading
from tools.benchmarks.speed.subjects import SAMPLING, TOKENS, Bench, header, row
from tools.benchmarks.timing import interleaved

DTYPES, PROMPTS = ("float32", "bfloat16"), 500
METRICS = ["held_out_judge", "perplexity", "dist_2"]


def run(bench: Bench) -> None:
    """Precision, at batch 1. A critic that is given as --trained is also judged, on 500 neutral test prompts."""
    header("Method", "Weights", "ms a token", *METRICS)
    reading = Reading(validation_percent=20, test_percent=80)
    prompts = read_prompts(str(bench.data / "prompts/dexperts-neutral.jsonl"), reading, "test")[:PROMPTS]
    for subject in (subject for subject in bench.subjects if subject.method == "critic"):
        controllers, short = {dtype: bench.load(subject, dtype) for dtype in DTYPES}, bench.prompts(subject, 1)
        ways = {dtype: partial(controller.generate, short, **SAMPLING) for dtype, controller in controllers.items()}
        for dtype, seconds in interleaved(ways, 5).items():
            scores = [""] * len(METRICS)
            if subject.name in bench.trained:
                (output := bench.output / subject.name / f"{dtype}.jsonl").unlink(missing_ok=True)
                controllers[dtype].generate_to(output, prompts, batch_size=128)
                found = lit_ctg.evaluate(output, metrics=METRICS, judges_read="whole", dtype="bfloat16")[dtype]
                scores = ["{value:.3g} ({low:.3g} to {high:.3g})".format(**found[metric]) for metric in METRICS]
            row(subject.name, dtype, f"{1000 * seconds / TOKENS:.1f}", *scores)
