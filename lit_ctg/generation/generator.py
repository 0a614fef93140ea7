"""The base of everything that generates text. It is what `lit_ctg.load` returns, and knows nothing of training."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, cast

from pydantic_core import to_jsonable_python

from lit_ctg.engine.scheduler import Pipeline, Task, run
from lit_ctg.engine.steering import Steering
from lit_ctg.errors import UserError
from lit_ctg.evaluation.aims import Aim, aim_of
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.files import digest
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.outputs import OutputFile, refuse_existing
from lit_ctg.generation.prompt_logprobs import note_prompt_logprobs
from lit_ctg.generation.prompts import Prompt, PromptLike, Result, as_prompts
from lit_ctg.generation.rows import Row
from lit_ctg.generation.settings import ROW_OPTIONS, Settings
from lit_ctg.generation.thinking import think
from lit_ctg.models.holder import ModelHolder
from lit_ctg.scoring.rewards import Reward

Prompts = str | Iterable[PromptLike | Prompt]


class TextGenerator[Own: Settings](ModelHolder):  # Own is the class of a method's options
    """A method overrides `steering` to change each token's logits, or `pipeline` to work on whole texts."""

    reward: Reward | None = None  # what it was trained against, for the `training_scorer` metric
    takes_control = False
    serves_any_backbone = False  # otherwise a checkpoint is tied to the revision that it was trained with
    steers_at_zero = False  # otherwise only the backbone runs at strength 0
    page = "lit_ctg.serving.page"  # the module whose `tabs` shows it under `serve`
    separator = ""  # shown between a prompt and its text
    origin: str | None = None  # a digest of the files that it was loaded from
    reserved_tokens = 0  # of the context, for what the method adds to a prompt

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in {"stepper", "steer"} & vars(cls).keys():  # it would never be called, and so steer nothing
            raise UserError(f"{cls.__name__} defines `{name}`. Define `steering` or `pipeline`: see CHANGELOG.md.")

    def __init__(self, backbone: str, generation: Own, evaluation: Evaluation) -> None:
        super().__init__()
        if self.serves_any_backbone:
            self.backbone = self.helper(LocalBackbone, backbone)
        else:
            self.backbone = self.pretrained("backbone", LocalBackbone, backbone)
        self.generation, self.evaluation, self.method = generation, evaluation, type(self).__name__
        self.usage: Counter[str] = Counter()  # of an API, since it was built

    # What a method may override

    def check_settings(self, settings: Own) -> None:
        """Refuse what this checkpoint cannot do."""

    def encode(self, prompt: Prompt, settings: Own, strength: float) -> list[int]:
        return self.backbone.fit(self.backbone.encode(prompt, settings), settings, self.reserved_tokens)

    def steering(self, settings: Own) -> Steering | None:
        """It serves many rows, each at its own power, whose settings differ only in those that every method has."""
        return None

    def route(self, row: Row) -> None:
        """Give a steered row another `model` than the backbone, or a `batch` of its own kind."""

    def pipeline(self, rows: Sequence[Row]) -> Pipeline[None]:
        """Fill in one of the `groups` of steered rows."""
        yield rows

    def groups(self, rows: list[Row]) -> Iterable[Sequence[Row]]:
        """The steered rows that go through a pipeline together. They have the same settings."""
        return ([row] for row in rows)

    def plain(self, rows: list[Row]) -> Iterator[Task[Row]]:
        """The work for rows at strength 0."""
        return (Task([row], _direct(row)) for row in rows)

    def describe(self, settings: Own) -> dict[str, Any]:
        """What the settings mean in absolute terms, saved beside the output."""
        return {"absolute_strength": settings.powers}

    def backbone_identity(self, settings: Own) -> dict[str, Any]:
        return {"backbone": self.backbone.name, "revision": self.backbone.revision}

    def display(self, settings: Own) -> Callable[[Row], str] | None:
        """How a terminal shows a finished row, where that is more than its text."""
        return None

    def join(self, others: Sequence[TextGenerator[Any]]) -> TextGenerator[Any]:
        """One generator that steers with this checkpoint and the others together."""
        raise UserError(f"A {self.method} cannot be mixed with other checkpoints. Give one.")

    def warm_up(self, settings: Own | None = None) -> None:
        """Load now whatever the first text would wait for."""
        control = "news" if self.takes_control else None
        self.generate("", control, strength=1, strength_unit=1, max_new_tokens=1, num_samples=1, chat=False)

    # Generating

    def generate(self, prompts: Prompts, control: str | None = None, **options: Any) -> list[Result]:
        """One result for each prompt, sample and strength, in that order. `options` are those of the shell."""
        rows = self.rows(prompts, control, **options)
        for _ in self.write(rows):
            pass
        return [row.result() for row in rows]

    def stream(self, prompts: Prompts, control: str | None = None, **options: Any) -> Iterator[Result]:
        """Pieces of text as they are written. Joined by id, sample and strength, they are what `generate` gives."""
        pieces = Pieces()
        return map(pieces.next, self.write(self.rows(prompts, control, **options), streaming=True))

    def generate_to(
        self, output: str | Path, prompts: Prompts, control: str | None = None, resume: bool = False, **options: Any
    ) -> list[Result]:
        """Write the shell's output file. Returns the results of this call, so not those that `resume` found there."""
        refuse_existing(path := Path(output), resume)
        rows = self.rows(prompts, control, **options)
        file = OutputFile(path, rows, self.provenance(**options), self.generation.model_dump())
        # A model that cannot load leaves no file, and loading is not timed.
        self.warm_up(self.generation.replace(**options))
        return [row.result() for row in file.fill(self.write, self.usage, resume)]

    def rows(self, prompts: Prompts, control: str | None = None, **options: Any) -> list[Row]:
        """Check everything, and do no work yet."""
        settings = self.generation.replace(**options)
        self.check_settings(settings)
        if settings.logprobs is not None and type(self).pipeline is not TextGenerator.pipeline:
            raise UserError(f"{self.method} chooses or edits whole texts, so it has no logprobs. Leave them out.")
        checked = as_prompts([prompts] if isinstance(prompts, str) else prompts, control)
        if not self.takes_control and any(prompt.control for prompt in checked):
            raise UserError(f"This {self.method} has one fixed aim and takes no control text. Leave it out.")
        rows = self.backbone.rows(checked, settings, self.encode)
        for row in rows:
            row.separator = self.separator
        return rows

    def write(self, rows: Sequence[Row], streaming: bool = False) -> Iterator[Row]:
        """Fill in the rows. Yield each as it finishes or, when streaming, also whenever its text grows."""
        news = run(self.tasks(rows), rows[0].settings.batch_size if rows else 1)
        return (row for row in news if streaming or row.finish_reason)

    def tasks(self, rows: Sequence[Row]) -> Iterator[Task[Row]]:
        """The work for a scheduler. Prompts of similar length go together, which wastes least."""
        rows = sorted(rows, key=lambda row: -len(row.prompt_ids))
        yield from self.plain([row for row in rows if not (row.power or self.steers_at_zero)])
        for _, alike in groupby(
            (row for row in rows if row.power or self.steers_at_zero), lambda row: id(row.settings)
        ):
            settings = self.settings_of((own := list(alike))[0])
            if steering := self.steering(settings):
                steering.key = id(self), settings.model_dump_json(exclude=ROW_OPTIONS)
            yield from (Task(group, self._steered(group, steering)) for group in self.groups(own))

    def _steered(self, rows: Sequence[Row], steering: Steering | None) -> Pipeline[None]:
        yield from think(self.backbone, rows)
        for row in rows:
            row.steering = steering
            self.route(row)
            yield from note_prompt_logprobs(row)
        yield from self.pipeline(rows)

    def settings_of(self, row: Row) -> Own:
        return cast(Own, row.settings)

    # What it is

    @property
    def aimed_label(self) -> str | None:
        """The class that it steers to, where no reward says so."""
        return self.evaluation.label or getattr(self, "label", None)

    @property
    def aim(self) -> Aim:
        return aim_of(self.reward, self.aimed_label)

    def provenance(self, **options: Any) -> dict[str, Any]:
        """All that decides a text."""
        settings = self.generation.replace(**options)
        own = {
            name: value for name, value in self.hparams.items() if name not in ("backbone", "generation", "evaluation")
        }
        return {
            "method": self.method,
            **self.backbone_identity(settings),
            "dtype": self.placement.dtype_name,
            "reward": self.reward and self.reward.saved(),
            "label": self.reward.label if self.reward and self.reward.is_one_class else self.aimed_label,
            "aim": self.aim._asdict(),
            "separator": self.separator,
            **settings.model_dump(),
            **self.describe(settings),
            "weights": self.origin,
            "options": None if self.origin else digest(to_jsonable_python(own)),
        }


class Pieces:
    """Cuts growing rows into results that each hold what is new."""

    def __init__(self) -> None:
        self.sent: dict[Row, tuple[int, int]] = {}  # characters and log-probabilities

    def next(self, row: Row) -> Result:
        characters, logprobs = self.sent.get(row, (0, 0))
        self.sent[row] = len(row.text), len(row.logprobs)
        return replace(row.result(logprobs_from=logprobs), text=row.text[characters:])


def _direct(row: Row) -> Pipeline[None]:
    yield from think(row.model, [row])
    yield from note_prompt_logprobs(row)
    yield [row]


def generate_rows(rows: Sequence[Row]) -> None:
    """Fill in a backbone's rows as they stand, with whatever steering they have been given."""
    tasks = (Task([row], _direct(row)) for row in sorted(rows, key=lambda row: -len(row.prompt_ids)))
    for _ in run(tasks, rows[0].settings.batch_size if rows else 1):
        pass
