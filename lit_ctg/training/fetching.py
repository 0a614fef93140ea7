"""Downloading every model that a recipe needs, for nodes with no network."""

from lit_ctg.training.plan import drafted
from lit_ctg.training.stage import Stage


def fetch(stages: list[Stage]) -> list[str]:
    """Each model is loaded once, which is the only proof that all its files are there."""
    fetched: list[str] = []
    with drafted(stages) as drafts:
        for stage in stages:
            stage.stages_folder = drafts
            stage.module.check()
            for model in (*stage.module.needed.values(), *stage.module.helpers):
                if model.name not in fetched and not model.name.startswith(str(drafts)):
                    model.load(), model.tokenizer
                    fetched.append(model.name)
            del stage.built
    return fetched
