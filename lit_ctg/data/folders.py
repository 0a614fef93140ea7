"""A folder as records: its splits, and the layouts in which corpora are distributed."""

import re
from collections.abc import Iterator
from itertools import takewhile, zip_longest
from pathlib import Path

from lit_ctg.data.formats import BY_SUFFIX, JSON_SUFFIXES, read_file, read_text
from lit_ctg.data.records import MAX_ROW_CHARACTERS, TOO_LONG, Record, Report
from lit_ctg.data.text_files import is_decoded, marked_lines, open_marked, stem, suffix
from lit_ctg.errors import UserError

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
CLASS_NAMES = {"pos", "neg", "positive", "negative", "neutral", "spam", "ham", "toxic", "nontoxic", "good", "bad"}
# The word in the name of a line-aligned file, and the column that it gives.
SIDES = {
    **dict.fromkeys(("source", "sources", "src", "complex"), "source"),
    **dict.fromkeys(("target", "targets", "tgt", "trg", "simple"), "target"),
    **dict.fromkeys(("title", "titles", "prompt", "prompts"), "prompt"),
    **dict.fromkeys(("abs", "abstracts", "text", "texts", "plots", "stories", "sentences", "reviews"), "text"),
    **dict.fromkeys(("label", "labels"), "label"),
}
WRITING_PROMPTS = {".wp_source": "prompt", ".wp_target": "text"}
NOT_DATA = re.compile(r"(readme|licen[cs]e|changelog|citation|dataset_infos?|desktop\.ini|thumbs\.db)(\.\w+)?", re.I)


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$", "__MACOSX"))


def files_under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [file for entry in sorted(path.iterdir()) if not _is_hidden(entry.name) for file in files_under(entry)]


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", name.lower())


def _is_table(path: Path) -> bool:
    return suffix(path) in (*BY_SUFFIX, *JSON_SUFFIXES)


def _entries(folder: Path, report: Report) -> list[Path]:
    entries = []
    for entry in sorted(folder.iterdir()):
        if entry.is_file() and NOT_DATA.fullmatch(entry.name):
            report.skip("files that are not data", str(entry))
        elif not _is_hidden(entry.name):
            entries.append(entry)
    return entries


def read_folder(folder: Path, report: Report) -> Iterator[Record]:
    entries = _entries(folder, report)
    if len(entries) == 1 and entries[0].is_dir() and entries[0].name.lower() not in {*SPLIT_NAMES, *CLASS_NAMES}:
        yield from read_folder(entries[0], report)  # an unpacked archive
        return
    groups: dict[str | None, list[Path]] = {}
    for entry in entries:
        split = next((SPLIT_NAMES[word] for word in reversed(_words(entry.name)) if word in SPLIT_NAMES), None)
        groups.setdefault(split, []).append(entry)
    others = groups.pop(None, [])
    # One story called "night train" does not make a folder of documents a split corpus.
    is_split = (len(groups) > 1 and len(others) <= 10) or (bool(groups) and not others)
    if not is_split or report.reading.layout == "documents":
        yield from _read_group(entries, folder, report)
        return
    for entry in others:
        report.skip("files outside the splits", str(entry))
    for split in ("train", "validation", "test"):
        group = groups.get(split, [])
        if len(group) == 1 and group[0].is_dir():
            group = _entries(group[0], report)
        yield from (record._replace(split=split) for record in _read_group(group, folder, report))


def _read_group(entries: list[Path], folder: Path, report: Report) -> Iterator[Record]:
    layout = report.reading.layout
    if layout == "documents":
        return _documents([file for entry in entries for file in files_under(entry)], report)
    if any(entry.is_dir() for entry in entries):
        return _class_folders(entries, report)
    if len(entries) <= 1:
        return (record for entry in entries for record in read_file(entry, report))
    names = _distinctive_names(entries)
    sides = [
        WRITING_PROMPTS.get(suffix(file)) or next((SIDES[word] for word in _words(name) if word in SIDES), None)
        for file, name in zip(entries, names, strict=True)
    ]
    match layout or _layout(entries, names, sides, folder):
        case "classes":
            return _class_files(entries, names, report)
        case "documents":
            return _documents(entries, report)
        case "shards":
            return (record for entry in entries for record in read_file(entry, report))
        case aligned:
            columns = sides if all(sides) and len(set(sides)) == len(sides) else names
            return _aligned(dict(zip(map(str, columns), entries, strict=True)), aligned == "wikiplots", report)


def _shared_opening(lists: list[list[str]]) -> int:
    return sum(1 for _ in takewhile(lambda items: len(set(items)) == 1, zip(*lists, strict=False)))


def _distinctive_names(files: list[Path]) -> list[str]:
    """Each file's name less what all share: `rt-polarity.pos` and `rt-polarity.neg` give `pos` and `neg`."""
    parts = [re.split(r"([._\- ]+)", file.name) for file in files]
    start = _shared_opening(parts)
    end = _shared_opening([part[start:][::-1] for part in parts])
    return [
        "".join(part[start : len(part) - end]).strip("._- ") or stem(file)
        for part, file in zip(parts, files, strict=True)
    ]


def _layout(files: list[Path], names: list[str], sides: list[str | None], folder: Path) -> str:
    if all(name.lower() in CLASS_NAMES for name in names):
        return "classes"
    is_numbered = all(any(character.isdigit() for character in name) for name in names)
    if all(map(_is_table, files)) and is_numbered:
        return "shards"
    if not any(map(_is_table, files)):
        if sorted(name.lower() for name in names) == ["plots", "titles"]:
            return "wikiplots"
        if all(sides) and len(set(sides)) == len(sides):
            return "aligned"
        if len(files) > 20 or (is_numbered and len(files) > 2):
            return "documents"
    raise UserError(
        f"The files in {folder} ({', '.join(file.name for file in files[:6])}) can be read in several ways. Name one "
        "file, or set layout to classes (a file for each class), documents (a file for each text), "
        "aligned (line by line) or shards (parts of one table)."
    )


def _documents(files: list[Path], report: Report) -> Iterator[Record]:
    report.found("a file for each text")
    for path in files:
        with open_marked(path, report) as file:
            text = file.read(MAX_ROW_CHARACTERS + 1)
        if len(text) > MAX_ROW_CHARACTERS:
            raise UserError(f"{path}: {TOO_LONG}")
        if not text.strip():
            report.skip("empty files", str(path))
        elif is_decoded(text, str(path), report):
            yield Record({"text": text.rstrip("\n")}, str(path))


def _labelled(records: Iterator[Record], label: str) -> Iterator[Record]:
    """A table's own `label` column is kept, and the class then stands beside it."""
    for record in records:
        record.values["class" if "label" in record.values else "label"] = label
        yield record


def _class_folders(entries: list[Path], report: Report) -> Iterator[Record]:
    report.found("a folder for each class")
    for entry in entries:
        if entry.is_file():
            report.skip("files outside the class folders", str(entry))
            continue
        for file in (file for inner in _entries(entry, report) for file in files_under(inner)):
            yield from _labelled(read_file(file, report) if _is_table(file) else _documents([file], report), entry.name)


def _class_files(files: list[Path], names: list[str], report: Report) -> Iterator[Record]:
    report.found("a file for each class")
    for file, name in zip(files, names, strict=True):
        yield from _labelled((read_file if _is_table(file) else read_text)(file, report), name)


def _items(path: Path, as_stories: bool, report: Report) -> Iterator[str]:
    stripped = (line.removesuffix("\n") for line in marked_lines(path, report))
    if suffix(path) in WRITING_PROMPTS:
        yield from (re.sub(" ?<newline> ?", "\n", line) for line in stripped)
    elif not as_stories:
        yield from stripped
    else:  # WikiPlots: a sentence a line, and <EOS> after each story
        sentences: list[str] = []
        size = 0
        for line in stripped:
            if line.strip() == "<EOS>":
                yield " ".join(sentences)
                sentences, size = [], 0
            elif (size := size + len(line)) > MAX_ROW_CHARACTERS:
                raise UserError(f"{path}: {TOO_LONG}")
            elif line.strip():
                sentences.append(line)
        if sentences:
            yield " ".join(sentences)


def _aligned(files: dict[str, Path], is_wikiplots: bool, report: Report) -> Iterator[Record]:
    report.found("WikiPlots" if is_wikiplots else "line-aligned files")
    if is_wikiplots:  # the same names may hold one plot a line
        is_wikiplots = any(line.strip() == "<EOS>" for line in marked_lines(files["text"], report))

    def read(column: str) -> Iterator[str]:
        return _items(files[column], is_wikiplots and column == "text", report)

    # Counted first, so that a mismatch is refused before any row is used. Blank lines at the end do not count.
    counts = {name: max((n for n, item in enumerate(read(name), start=1) if item.strip()), default=0) for name in files}
    if len(set(counts.values())) > 1:
        sizes = " and ".join(f"{files[name]} has {count:,}" for name, count in counts.items())
        raise UserError(f"Line-aligned files need the same number of rows, but {sizes}. Mend the shorter one.")
    first = next(iter(files.values()))
    for number, items in enumerate(zip_longest(*map(read, files), fillvalue=""), start=1):
        place = f"{first}, line {number}"
        if not any(item.strip() for item in items):
            report.skip("empty rows", place)
        elif all(
            is_decoded(item, f"{file}, row {number}", report) for file, item in zip(files.values(), items, strict=True)
        ):
            yield Record(dict(zip(files, items, strict=True)), place)
