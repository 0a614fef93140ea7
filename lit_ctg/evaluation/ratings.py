"""Ratings by people: a blinded sheet to hand out, and the filled sheets as metrics."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lit_ctg.data.filters import as_number
from lit_ctg.data.reader import Reader
from lit_ctg.data.records import as_text
from lit_ctg.errors import UserError
from lit_ctg.evaluation.base import TextMetric, is_scorable
from lit_ctg.evaluation.systems import System, prompt_key
from lit_ctg.evaluation.tables import spreadsheet
from lit_ctg.files import digest
from lit_ctg.generation.prompts import Result

SHOWN = ("item", "prompt", "control", "text")
FREE_TEXT = ("comment", "comments", "note", "notes", "rater")


def item_code(result: Result) -> str:
    """Made from the text and not its system, so it reveals nothing and there is no key to lose."""
    return "t" + digest(prompt_key(result), result.text)[:12]  # the letter keeps a spreadsheet from reading a number


def blinded_sheet(systems: Sequence[System], questions: Sequence[str], prompts: int, seed: int) -> str:
    """Every system's texts for some prompts that all of them have, shuffled."""
    if taken := {name.casefold() for name in questions} & {*SHOWN, *FREE_TEXT}:
        raise UserError(f"A question cannot be named {taken.pop()}. Choose another name.")
    shared = sorted(set.intersection(*({prompt_key(result) for result in system.results} for system in systems)))
    if not shared:
        raise UserError("The systems share no prompt. Generate them from the same file.")
    draw = random.Random(seed)
    chosen = set(draw.sample(shared, min(prompts, len(shared))))
    results = (result for system in systems for result in system.results)
    items = {item_code(result): result for result in results if prompt_key(result) in chosen and is_scorable(result)}
    rows = [
        [code, x.context, x.control or "", x.text.strip(), *[""] * len(questions)] for code, x in sorted(items.items())
    ]
    draw.shuffle(rows)
    return spreadsheet([[*SHOWN, *questions], *rows])


class Rating(TextMetric):
    """The mean over texts of the mean over raters."""

    higher_is_better = True
    needs = "a rating of one of its texts"

    def __init__(self, ratings: dict[str, list[float]], sheets: Sequence[Path]) -> None:
        super().__init__()
        self.ratings, self.sheets = ratings, sheets

    def settings(self) -> dict[str, Any]:
        return {"sheets": [sheet.name for sheet in self.sheets]}

    def read(self, result: Result) -> Any:
        return self.ratings.get(item_code(result))

    def measure(self, inputs: list[Any]) -> Sequence[Any]:
        return [math.fsum(ratings) / len(ratings) for ratings in inputs]


def rating_metrics(sheets: Sequence[Path], systems: Sequence[System]) -> dict[str, TextMetric]:
    """One sheet for each rater. A blank cell is no rating."""
    known = {item_code(result) for system in systems for result in system.results}
    ratings: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for sheet in sheets:
        reader = Reader(sheet)
        for record in reader:
            cells = {reader.roles.assigned.get(name, name).casefold(): value for name, value in record.values.items()}
            if (code := as_text(cells.get("item")).strip()) not in known:
                raise UserError(
                    f"{record.place}: the item {code!r:.40} is in none of the inputs. Give the sheet's own inputs."
                )
            for question, cell in cells.items():
                if question in (*SHOWN, *FREE_TEXT) or not as_text(cell).strip():
                    continue
                if (rating := as_number(cell)) is None:
                    raise UserError(f"{record.place}: {question} is {cell!r:.40}. Give a number, or leave it blank.")
                ratings[question][code].append(rating)
    if sheets and not ratings:
        raise UserError("The sheets hold no ratings yet. Fill in the question columns.")
    return {f"rated_{question}": Rating(dict(given), sheets) for question, given in ratings.items()}
