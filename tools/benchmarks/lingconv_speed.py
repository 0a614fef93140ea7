"""LingConv's extraction and quality control, against a bare parse and as published, in float32.

python -m tools.benchmarks.lingconv_speed CKPT PAIRS
"""

import argparse
from itertools import islice

from lit_ctg.data.reader import Reader
from lit_ctg.methods.lingconv.english import tidy
from lit_ctg.methods.lingconv.extractor import Extractor, pipeline
from lit_ctg.methods.lingconv.module import LingConv
from lit_ctg.training.stage import quieten
from tools.benchmarks import published_lingconv
from tools.benchmarks.timing import interleaved, machine, show

SEARCH = {"quality_control": "search", "faithful": False, "by_sentence": False, "max_new_tokens": 64}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("pairs")
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    quieten()
    module = LingConv.load_from_checkpoint(args.checkpoint)
    module.warm_up()
    texts = list(
        dict.fromkeys(tidy(row.values["source"], module.spellings) for row in islice(Reader(args.pairs), 1000))
    )
    print(machine())
    ways = {"a bare parse": lambda: list(pipeline().pipe(texts)), "lit_ctg": lambda: Extractor().vectors(texts)}
    show(f"Extraction from {len(texts)} sentences", interleaved(ways, 3))

    rows, traces = [{"prompt": texts[at], "control": texts[-1 - at]} for at in range(64)], {}
    settings = module.generation.replace(**SEARCH)

    def published() -> None:
        traces["theirs"] = [published_lingconv.quality_control(module, *row.values(), settings) for row in rows]

    def ours() -> None:
        found = (result.columns["sentences"][0].get("trace", []) for result in module.generate(rows, **SEARCH))
        traces["ours"] = [[(entry["text"], entry["step"]) for entry in trace] for trace in found]

    show("The line search on 64 sentences", interleaved({"as published": published, "lit_ctg": ours}, args.repeats))
    same = sum(mine == theirs for mine, theirs in zip(traces["ours"], traces["theirs"], strict=True))
    print(f"{same} traces are the same; {sum(len(trace) > 1 for trace in traces['ours'])} took a step")


if __name__ == "__main__":
    main()
