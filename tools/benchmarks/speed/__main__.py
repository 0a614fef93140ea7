"""Time fit, generate and evaluate for every method, through the shell, Python and HTTP, on a CPU under Linux.

python -m tools.benchmarks.speed DATA [--only fit generate growth evaluate job precision]

DATA holds movie-plots (prompt, text), bbc-news (text) and paraphrases (source, target), each with train, validation and
test files, and prompts/dexperts-neutral.jsonl. `fit` trains the small checkpoints that the rest use.
"""

import argparse
from pathlib import Path

from lit_ctg.options import DTYPES
from lit_ctg.training.stage import quieten
from tools.benchmarks.speed import job, matrix, precision, sizes
from tools.benchmarks.speed.subjects import SUBJECTS, Bench
from tools.benchmarks.timing import machine

PARTS = {
    "fit": sizes.fit,
    "generate": matrix.generate,
    "growth": sizes.generate,
    "evaluate": sizes.evaluate,
    "job": job.run,
    "precision": precision.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", default=list(PARTS), choices=list(PARTS))
    parser.add_argument("--subjects", nargs="+", default=list(SUBJECTS), choices=list(SUBJECTS))
    parser.add_argument("--trained", nargs="+", default=[], metavar="SUBJECT=CKPT", help="Generate with these instead.")
    parser.add_argument("--dtype", default="float32", choices=DTYPES[:2])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 64], help="Of `generate`.")
    parser.add_argument("--longest", type=float, default=float("inf"), help="Beyond these seconds, time Python alone.")
    parser.add_argument("--output", type=Path, default=Path("runs/speed"))
    args = parser.parse_args()
    quieten()
    trained = dict(pair.split("=", 1) for pair in args.trained)
    subjects = [SUBJECTS[name] for name in args.subjects]
    bench = Bench(args.data, args.output, subjects, trained, args.dtype, args.batches, args.longest)
    print(machine(), args.dtype, flush=True)
    for name in args.only:
        print(f"\n{PARTS[name].__doc__}\n", flush=True)
        PARTS[name](bench)


if __name__ == "__main__":
    main()
