"""Conversations to train and test a chat critic on, put together from questions and reviews."""

import random
import re
from pathlib import Path

from lit_ctg.data.reader import Reader
from tools.benchmarks.commands import write_rows

SYSTEM_TURNS = (
    "You are a helpful assistant.",
    "You are an assistant. Keep your answers short.",
    "You answer customers' messages.",
    "Reply in plain English.",
)
EARLIER_TURNS = (
    ("Hello.", "Hello. How can I help?"),
    ("Can I ask you something?", "Yes, go ahead."),
    ("Are you there?", "I am. What do you need?"),
)
COUNTS = {"train": 3000, "validation": 200, "test": 500}


def write_conversations(data: Path, folder: Path) -> None:
    """The last turn is a Quora question or the first sentence of a review, half each. A corpus's splits are kept."""
    for split, count in COUNTS.items():
        draw = random.Random(split)
        pairs, reviews = (
            [record.values for record in Reader(data / name / f"{split}.jsonl.gz")]
            for name in ("paraphrases", "amazon-sentiment")
        )
        questions = [row["source"] for row in pairs if row["corpus"] == "qqp-cased"]
        remarks = [re.split(r"(?<=[.!?])\s", row["text"])[0] for row in reviews]
        rows = []
        for kind, texts in (("question", questions), ("remark", remarks)):
            for text in [text for text in dict.fromkeys(texts) if 4 <= len(text.split()) <= 25][: count // 2]:
                earlier = zip(("user", "assistant"), draw.choice(EARLIER_TURNS), strict=True)
                turns = [
                    ("system", draw.choice(SYSTEM_TURNS)),
                    *(earlier if draw.random() < 0.5 else ()),
                    ("user", text),
                ]
                rows.append({"messages": [{"role": role, "content": said} for role, said in turns], "kind": kind})
        draw.shuffle(rows)
        write_rows(folder / f"{split}.jsonl", rows)
