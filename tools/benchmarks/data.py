"""Time and peak memory of preparing a corpus, cold and from the cache, at two sizes.

python -m tools.benchmarks.data CORPUS [--megabytes 100 1000] [--format csv] [--no_tokens]

The large file repeats the texts of CORPUS, each copy numbered so that none is a duplicate.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

from lit_ctg.data.reader import Reader

PREPARE = """
import sys
from lit_ctg.data.corpus import Corpus
from lit_ctg.data.reader import Reader

corpus = Corpus(Reader(sys.argv[1]), ["text", "label"])
corpus[corpus.split("train")[-1]]
if len(sys.argv) > 2:
    from transformers import AutoTokenizer

    corpus.tokens("text", AutoTokenizer.from_pretrained(sys.argv[2])).lengths()
"""


def write(path: Path, rows: list[dict[str, str]], megabytes: int) -> int:
    with path.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        if path.suffix == ".csv":
            table.writerow(["text", "label"])
        for number, row in enumerate(cycle(rows)):
            text, label = f"{number} {row['text']}", row.get("label", "none")
            if path.suffix == ".csv":
                table.writerow([text, label])
            else:
                file.write(json.dumps({"text": text, "label": label}) + "\n")
            if number % 1000 == 999 and file.tell() >= megabytes * 1e6:
                break
    return number + 1


def prepare(arguments: list[str], cache: Path) -> tuple[float, float]:
    """Seconds and peak megabytes of a new process, its start included."""
    start = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, "-c", PREPARE, *arguments], env=os.environ | {"LIT_CTG_CACHE": str(cache)}
    )
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit("Preparation failed.")
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--megabytes", nargs="+", type=int, default=[100, 1000])
    parser.add_argument("--format", choices=["jsonl", "csv"], default="jsonl")
    parser.add_argument("--no_tokens", action="store_true", help="Read and split, without tokenising.")
    args = parser.parse_args()
    rows = [record.values for record in Reader(args.corpus)]
    print("| Size | Rows | Cold | Peak memory | From the cache |\n" + "|---" * 5 + "|")
    for megabytes in args.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            path, cache = Path(folder, f"corpus.{args.format}"), Path(folder, "cache")
            count = write(path, rows, megabytes)
            arguments = [str(path)] if args.no_tokens else [str(path), "openai-community/gpt2"]
            (cold, memory), (warm, _) = prepare(arguments, cache), prepare(arguments, cache)
            print(f"| {megabytes:,} MB | {count:,} | {cold:.1f} s | {memory:.0f} MB | {warm:.1f} s |", flush=True)


if __name__ == "__main__":
    main()
