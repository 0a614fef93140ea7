"""Reading what an earlier release stored in another form: checkpoints, runs, outputs and paid replies."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lit_ctg.files import cache_folder, digest, digest_files
from lit_ctg.generation.settings import ApiSettings
from lit_ctg.models.folders import PREFIX, model_files

MOVED = {
    f"lit_ctg.scoring.training.{name}": f"lit_ctg.training.classifiers.{name}"
    for name in ("TextClassifier", "RewardClassifier")
}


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


def current_class(name: Any) -> Any:
    """A class's path as a checkpoint, a run or a run's config may hold it. Any other value is returned as it is."""
    return MOVED.get(name, name) if isinstance(name, str) else name


def has_other_columns(settings: dict[str, Any], row: dict[str, Any], columns: dict[str, Any]) -> bool:
    """Release 0.2 saved no digest of an output's input columns, so each of its rows is compared."""
    return "columns" not in settings and any(row.get(name) != value for name, value in columns.items())


def with_affinities(rollouts: dict[str, Any]) -> dict[str, Any]:
    """Rollouts from before topics have none."""
    return {"affinities": rollouts["tokens"].new_zeros(rollouts["tokens"].shape).float()} | rollouts
