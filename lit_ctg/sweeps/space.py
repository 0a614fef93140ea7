"""A sweep's YAML file."""

from typing import Any, Literal

from pydantic import Field, model_validator

from lit_ctg.options import Options
from lit_ctg.training.recipe import Recipe, read_yaml, typed


class Range(Options):
    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _ascends(self) -> Range:
        if self.low > self.high or (self.log and self.low <= 0):
            raise ValueError("low must not exceed high, and must be above 0 with log")
        return self


class Space(Options):
    config: list[str] | str
    """What each trial trains."""
    fixed: dict[str, Any] = {}
    """Values for every trial, by the keys of the command line."""
    search: dict[str, Range | list[Any]] = Field(min_length=1)
    """For each key, a range or a list of choices. A range of whole numbers gives whole numbers."""
    objectives: dict[str, Literal["maximize", "minimize"]] = Field(min_length=1, max_length=2)
    """Logged validation scores of the last stage. With one, weak trials are pruned."""
    trials: int = Field(20, ge=1)
    startup_trials: int = Field(5, ge=0)
    """So many are random, and are never pruned."""

    @classmethod
    def read(cls, name: str) -> Space:
        found = read_yaml(name)
        return cls.checked(**found if isinstance(found, dict) else {})

    def suggest(self, trial: Any) -> dict[str, str]:
        """The searched values, as they would be typed. A trial that has them already gives the same ones."""
        values = {}
        for key, span in self.search.items():
            if isinstance(span, list):
                values[key] = trial.suggest_categorical(key, list(map(typed, span)))
            else:
                is_whole = isinstance(span.low, int) and isinstance(span.high, int)
                values[key] = typed(
                    (trial.suggest_int if is_whole else trial.suggest_float)(key, span.low, span.high, log=span.log)
                )
        return values

    def ends(self) -> list[dict[str, str]]:
        """Values that together try each choice and each end of a range."""
        options = {key: span if isinstance(span, list) else [span.low, span.high] for key, span in self.search.items()}
        count = max(map(len, options.values()))
        return [{key: typed(values[at % len(values)]) for key, values in options.items()} for at in range(count)]

    def recipe(self, *overrides: dict[str, Any]) -> Recipe:
        merged = {key: value for part in (self.fixed, *overrides) for key, value in part.items()}
        return Recipe.read([self.config] if isinstance(self.config, str) else self.config, merged)
