"""Which column plays which role."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lit_ctg.data.source import Reading
from lit_ctg.errors import UserError

# For each role: its own name wins, then the usual names, then the fallbacks. Case and punctuation are ignored.
USUAL_NAMES = {
    "text": [
        "text",
        "texts sentence sentences review reviews reviewtext reviewbody content body document article abstract story "
        "plot comment commenttext tweet message passage paragraph completion response "
        "generation generatedtext output prediction hypothesis",
        "description",
    ],
    "label": [
        "label",
        "labels class category sentiment polarity topic quality isduplicate goldlabel",
        "rating overall stars",
    ],
    "prompt": ["prompt", "prompts prompttext prefix opening instruction question input"],
    "messages": ["messages", "conversation conversations chat"],
    "source": ["source", "src sentence1 question1 1string text1 texta original"],
    "target": ["target", "tgt sentence2 question2 2string text2 textb paraphrase"],
}
ROLES = tuple(USUAL_NAMES)
TITLES = ("title", "headline")
INSTRUCTION_INPUTS = ("input", "context")
KNOWN = {name for tiers in USUAL_NAMES.values() for tier in tiers for name in tier.split()} | {"id", "idx", *TITLES}


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def is_known_name(name: str) -> bool:
    # Punctuation at the end marks a sentence: "Review." is no header.
    return len(name) < 40 and _key(name) in KNOWN and not name.rstrip().endswith((".", "!", "?"))


def is_name_for(name: str, *roles: str) -> bool:
    return any(_key(name) in tier.split() for role in roles for tier in USUAL_NAMES[role])


def find_column(name: str, columns: Sequence[str]) -> str:
    """The column that the user means, in any letter case."""
    matches = [name] if name in columns else [column for column in columns if column.casefold() == name.casefold()]
    if len(matches) != 1:
        raise UserError(f"There is no column {name}. The columns are: {', '.join(columns)}.")
    return matches[0]


@dataclass
class Roles:
    columns: list[str]
    assigned: dict[str, str] = field(default_factory=dict)  # role: column
    ambiguous: dict[str, list[str]] = field(default_factory=dict)  # role: the columns that could play it
    is_instruction: bool = False  # whether the prompt is followed by its row's input or context

    @property
    def has_title(self) -> bool:
        """Whether the prompt could be a title or the text's own opening, which some commands settle themselves."""
        return self.assigned.get("text") in self.ambiguous.get("prompt", [])

    def need(self, *choices: str) -> str:
        """The first of these roles that the data has. Stops rather than guess."""
        for role in choices:
            if role in self.assigned:
                return role
            if role in self.ambiguous:
                raise UserError(self.question(role))
        raise UserError(f"No column holds the {choices[0]}. {self._remedy(choices[0])}")

    def question(self, role: str) -> str:
        return f"The {role} could be {' or '.join(self.ambiguous[role])}. {self._remedy(role)}"

    def _remedy(self, role: str) -> str:
        return f"Set --{role}_column (for fit, --data.{role}_column) to one of: {', '.join(self.columns)}."


def find_roles(sample: Sequence[dict[str, Any]], reading: Reading) -> Roles:
    """Roles by option, then by name, then by content where only one column can be the text."""
    roles = Roles(list(dict.fromkeys(name for values in sample for name in values)))
    for role in ROLES:
        if name := getattr(reading, f"{role}_column"):
            roles.assigned[role] = find_column(name, roles.columns)
    chosen = set(roles.assigned)

    def free() -> list[str]:
        return [column for column in roles.columns if column not in roles.assigned.values()]

    def offer(role: str, candidates: list[str]) -> None:
        if role in roles.assigned or role in roles.ambiguous or not candidates:
            return
        if len(candidates) == 1:
            roles.assigned[role] = candidates[0]
        else:
            roles.ambiguous[role] = candidates

    def named(names: Sequence[str], by_last_part: bool = False) -> list[str]:
        return [column for column in free() if _key(column.rpartition(".")[2] if by_last_part else column) in names]

    def is_prose(column: str) -> bool:
        texts = [values[column] for values in sample if isinstance(values.get(column), str) and values[column]]
        return sum(len(text[:200].split()) >= 3 for text in texts) > len(sample) / 2

    if "prompt" not in chosen and {_key(c) for c in free() if is_name_for(c, "prompt")} == {"instruction", "input"}:
        offer("prompt", named(["instruction"]))
        offer("text", named(["output"]))  # Alpaca's own `text` is all three in a template
    for role, tiers in USUAL_NAMES.items():
        for tier in tiers:
            offer(role, named(tier.split()))
    roles.is_instruction = "prompt" not in chosen and _key(roles.assigned.get("prompt", "")) == "instruction"
    if not {"prompt", "messages"} & roles.assigned.keys():  # nested fields, such as review.body
        for role in ("text", "label"):
            offer(role, named(" ".join(USUAL_NAMES[role]).split(), by_last_part=True))
    # Alone, `source` is where a text came from and `target` is its class.
    for role, partners in (("source", {"target"}), ("target", {"source", "prompt"})):
        is_alone = role in roles.assigned and role not in chosen and not partners & roles.assigned.keys()
        if is_alone and len(roles.assigned.keys() - {"label"}) > 1:
            column = roles.assigned.pop(role)
            offer("label", [column] if role == "target" and not is_prose(column) else [])
    if not (roles.assigned.keys() | roles.ambiguous.keys()) - {"label"}:
        flat = [column for column in free() if not isinstance(sample[0].get(column), list)]
        offer("text", flat if len(free()) == 1 else [column for column in flat if is_prose(column)])
    if all(re.fullmatch(r"column_\d+", column) for column in roles.columns):
        repeating = [c for c in free() if len({str(values.get(c)) for values in sample}) <= max(2, len(sample) // 10)]
        offer("label", [column for column in repeating if not is_prose(column)])
    if "text" in roles.assigned and "text" not in chosen and (titles := named(TITLES)):
        offer("prompt", [*titles, roles.assigned["text"]])
    return roles
