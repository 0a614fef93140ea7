"""Show how a file, a folder or a Hugging Face data set is read."""

import json
from collections import Counter
from typing import Any

from lit_ctg.cli.options import Parser, typed
from lit_ctg.data.source import Reading
from lit_ctg.errors import UserError
from lit_ctg.terminal import printable
lazy from lit_ctg.data.prompts import PROMPT_ROLES
lazy from lit_ctg.data.reader import Reader
lazy from lit_ctg.data.splits import SPLITS, Splitter
lazy from lit_ctg.generation.prompts import as_prompts

SHOWN_LABELS = 20


def main(command: str, argv: list[str]) -> None:
    parser = Parser(command, __doc__)
    parser.add_argument("path", metavar="FILE_OR_FOLDER")
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    parser.add_argument("--rows", type=int, default=3, metavar="N", help="How many rows to show. Default: 3.")
    parser.add_options("How to read it", Reading)
    args = parser.parse(argv)
    summary = summarise(args.path, Reading.checked(**typed(args, Reading.model_fields)), args.rows)
    print(json.dumps(summary) if args.json else printable(_describe(summary)))
    if summary["problem"]:  # after the summary, whose columns and rows help to answer it
        raise UserError(summary["problem"])


def summarise(path: str, reading: Reading, shown: int) -> dict[str, Any]:
    reader = Reader(path, reading)
    splitter, labels, gaps = Splitter(reader), Counter[str](), Counter[str]()
    first: list[dict[str, Any]] = []
    roles, ids, problem = reader.roles, [], None
    prompt_role = next((role for role in PROMPT_ROLES if role in roles.assigned), None)
    has_ids = "id" in map(str.lower, roles.columns)
    others = [role for role in roles.assigned if role not in ("prompt", "messages")]
    for record in reader:
        if (prompt_role and not reader.has_prompt(record, prompt_role)) or not reader.has(record, others):
            continue
        splitter.note(record)
        ids += [record.values.get("id")] if has_ids else []
        if len(first) < shown:
            first.append(record.values)
        if label := record.values.get("label"):
            labels[label] += 1
        gaps.update(role for role in reader.roles.assigned if record.values.get(role) in (None, ""))
    try:
        for role in roles.ambiguous:
            if not (role == "prompt" and roles.has_title):
                roles.need(role)
        roles.need("text") if roles.has_title else roles.need(*PROMPT_ROLES)
        as_prompts({"id": row_id, "prompt": ""} for row_id in ids)
    except UserError as error:
        problem = str(error)
    splits = splitter.splits()
    return {
        "rows": len(splits),
        "columns": reader.roles.columns,
        "first": first,
        "format": ", ".join(reader.report.formats),
        "encoding": ", ".join(reader.report.encodings),
        "roles": reader.roles.assigned,
        "undecided": reader.roles.ambiguous,
        "labels": dict(labels.most_common()),
        "splits": {name: int((splits == index).sum()) for index, name in enumerate(SPLITS)},
        "empty": dict(gaps),
        "skipped": reader.report.omissions(),
        "problem": problem,
    }


def _describe(summary: dict[str, Any]) -> str:
    def counts(counted: dict[str, int]) -> str:
        listed = [f"{name} {count:,}" for name, count in counted.items()]
        more = f" and {len(listed) - SHOWN_LABELS:,} more" if len(listed) > SHOWN_LABELS else ""
        return ", ".join(listed[:SHOWN_LABELS]) + more

    facts = [
        ("Format", summary["format"]),
        ("Encoding", summary["encoding"]),
        ("Rows", f"{summary['rows']:,} ({counts(summary['splits'])})"),
        ("Columns", ", ".join(summary["columns"])),
        ("Roles", ", ".join(f"{role} = {column}" for role, column in summary["roles"].items()) or "none found"),
        *(
            ("Undecided", f"the {role} could be {' or '.join(columns)}: set --{role}_column")
            for role, columns in summary["undecided"].items()
        ),
        ("Labels", counts(summary["labels"])),
        ("Empty", counts(summary["empty"])),
        *(("Skipped", omission) for omission in summary["skipped"] or ["nothing"]),
    ]
    lines = [f"{name:<10}{value}" for name, value in facts if value]
    for number, values in enumerate(summary["first"], start=1):
        lines.append(f"\nRow {number}")
        for name, value in values.items():
            text = json.dumps(value, ensure_ascii=False)
            lines.append(f"  {name}: {text if len(text) <= 100 else text[:99] + '…'}")
    return "\n".join(lines)
