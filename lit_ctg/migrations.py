"""Reading what an earlier release stored under other keys: pinned folders, paid replies and verdicts."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lit_ctg.files import cache_folder, digest, digest_files
from lit_ctg.generation.settings import ApiSettings
from lit_ctg.models.folders import PREFIX, model_files


def former_revision(folder: Path) -> str:
    """Release 0.2 pinned an export's folder with the export's own weights counted in."""
    return PREFIX + digest_files(model_files(folder))


def former_reply_key(settings: ApiSettings, content: Any, tokens: int, seed: int, draw: tuple[Any, ...]) -> str | None:
    """Release 0.2 sent these fields and no others. What was paid for then still serves the same command."""
    if settings.api_extra or settings.sent().keys() - {"temperature", "top_p"}:
        return None
    names = ("messages", "max_completion_tokens") if settings.api == "chat" else ("prompt", "max_tokens")
    body = {"model": settings.api_model, "temperature": settings.temperature, "top_p": settings.top_p, "seed": seed}
    return digest(settings.api_url, body | dict(zip(names, (content, tokens), strict=True)), *draw)


def former_verdicts(judge: dict[str, Any], questions: Iterable[str]) -> dict[str, float]:
    """Release 0.2 kept a judge's verdicts apart from other replies."""
    paths = {question: cache_folder() / "verdicts" / digest(judge, question) for question in questions}
    return {question: float(path.read_text()) for question, path in paths.items() if path.exists()}
