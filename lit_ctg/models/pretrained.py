"""A stock Hugging Face model, pinned to a revision and loaded on first use."""

import errno
import inspect
import json
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import jinja2
import torch
import transformers
from huggingface_hub import constants
from huggingface_hub import utils as hub
from torch import Tensor, nn
from transformers.utils import cached_file

from lit_ctg.errors import UserError, first_line, require
from lit_ctg.migrations import former_revision
from lit_ctg.models.folders import PREFIX, folder_revision
from lit_ctg.models.frozen import replace_attention, speed_up
from lit_ctg.models.hardware import Placement
from lit_ctg.models.linear import linear_for
from lit_ctg.models.memory import mapped_files, unmap

UNWRITABLE = (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR, errno.EEXIST)
# Some machines set years, for no limit. More than 24 days overflows the wait for a connection.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 86_400)
ADAPTER = "adapter_config.json"
_ONE_AT_A_TIME = threading.RLock()  # transformers patches torch's defaults while it loads


class Pretrained:
    """Holds a frozen model. It is no `nn.Module`, so the weights stay out of checkpoints, optimisers and DDP."""

    auto_class: ClassVar[Any] = transformers.AutoModel
    may_lack: ClassVar[tuple[str, ...]] = ()  # weights that the model can do without

    def __init__(self, name: str, revision: str | None = None, placement: Placement | None = None) -> None:
        self.name = name
        self.pinned = revision
        self.placement = placement or Placement()

    @cached_property
    def revision(self) -> str:
        """The commit on the Hub or, for a folder, a digest of its files."""
        folder = Path(self.name)
        if folder.is_dir():
            found = folder_revision(folder)
        elif self.pinned and self.pinned.startswith(PREFIX):
            raise UserError(f"The checkpoint needs the model folder {self.name}. If it has moved, give --backbone.")
        elif self.name.count("/") > 1 or self.name.startswith((".", "/", "~")):
            raise UserError(
                f"Cannot load the model {self.name}: there is no such folder in {Path.cwd()}. "
                "Give its full path, or a Hugging Face name."
            )
        else:
            with self._loading():
                config = self._file("config.json", self.pinned) or self._file(ADAPTER, self.pinned)
                found = Path(config or str(cached_file(self.name, "config.json", revision=self.pinned))).parent.name
        if self.pinned and not self._matches(self.pinned, found):
            raise UserError(
                f"The checkpoint was trained with another model than {self.name} ({self.pinned}, not {found}). "
                "Use that model, or train again."
            )
        return found

    def has_revision(self, revision: str) -> bool:
        return self._matches(revision, self.revision)

    def _matches(self, revision: str, found: str) -> bool:
        folder = Path(self.name)
        return revision == found or (folder.is_dir() and revision == former_revision(folder))

    def _file(self, name: str, revision: str | None) -> str | None:
        return cached_file(self.name, name, revision=revision, _raise_exceptions_for_missing_entries=False)

    @cached_property
    def adapted(self) -> Pretrained | None:
        """Where this is a PEFT adapter, the model that it changes."""
        revision = self.revision
        with self._loading():
            if self._file("config.json", revision) or not (file := self._file(ADAPTER, revision)):
                return None
            adapter = json.loads(Path(file).read_bytes())
            return Pretrained(adapter["base_model_name_or_path"], adapter.get("revision"))

    @cached_property
    def config(self) -> Any:
        return (self.adapted or self)._open(transformers.AutoConfig)

    @cached_property
    def tokenizer(self) -> Any:
        has_own = not self.adapted or self._file("tokenizer_config.json", self.revision)
        return (self if has_own else self.adapted or self)._open(transformers.AutoTokenizer)

    @cached_property
    def model(self) -> Any:
        model = self.load().requires_grad_(False).eval()
        self.prepare(model, is_as_stored=type(self).load is Pretrained.load and not self.adapted)
        return model

    @property
    def context(self) -> int:
        """The most tokens that the model reads at once."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", self.tokenizer.model_max_length)

    @property
    def window(self) -> int:
        """The context less any positions that the model keeps for itself, as RoBERTa does."""
        return min(self.context, self.tokenizer.model_max_length)

    def load(self, **options: Any) -> Any:
        """A fresh, stock copy of the model."""
        # Kernels on the Hub are remote code. A config may name one, and on a GPU the default is to fetch them.
        options |= {"attn_implementation": None, "use_kernels": False}
        options |= {"dtype": self.placement.dtype, "output_loading_info": True}
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # its report lists harmless extra weights, and is checked below
        try:
            model, report = (self.adapted or self)._open(self.model_class(), **options)
        finally:
            transformers.logging.set_verbosity(verbosity)
        missing = sorted(key for key in report["missing_keys"] if not set(key.split(".")) & set(self.may_lack))
        if self.adapted:
            peft = require("peft", "lora")
            with self._loading():
                model = peft.PeftModel.from_pretrained(model, self.name, revision=self.revision)
                missing = [key for key in missing if key.split(".")[0] not in (model.modules_to_save or ())]
                model = model.merge_and_unload().requires_grad_()
        if missing:
            raise UserError(
                f"{self.name} is not a trained {type(model).__name__}: it lacks {missing[0]}. Name one that is."
            )
        return model.to(self.placement.device)

    def model_class(self) -> Any:
        return self.auto_class

    def prepare(self, model: nn.Module, is_as_stored: bool = False) -> None:
        linear, spans = linear_for(self.placement), mapped_files() if is_as_stored else []

        def replaced(weight: Tensor, bias: Tensor | None) -> nn.Module:
            layer = linear(weight, bias)  # type: ignore[misc]
            unmap(weight, spans)
            return layer

        speed_up(model, linear and replaced)
        replace_attention(model)

    def refuse_float16(self) -> None:
        if self.config.model_type.endswith("t5"):
            raise UserError(f"{self.name} is a T5, which overflows in float16. Use bf16-mixed, or --dtype bfloat16.")

    def place(self, placement: Placement) -> None:
        if placement != self.placement:
            self.placement = placement
            self.unload()

    def unload(self) -> None:
        vars(self).pop("model", None)

    def plain_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """With no special token, even where a text spells one."""
        encoded = self.tokenizer(list(texts), add_special_tokens=False, split_special_tokens=True, verbose=False)
        return encoded["input_ids"]

    def token_texts(self, tokens: Iterable[int], with_special: bool = False) -> list[str]:
        """Each is decoded after another, since some tokenizers drop the space that marks the start of a word."""
        before = self.tokenizer.encode("a", add_special_tokens=False)
        pairs = [[*before, token] for token in tokens]
        return [text[1:] for text in self.tokenizer.backend_tokenizer.decode_batch(pairs, not with_special)]

    def render(self, turns: list[dict[str, str]], options: Mapping[str, Any], is_open: bool = True) -> str:
        """A conversation in the chat template, with its special tokens. An open one asks for the assistant's turn."""
        if not self.tokenizer.chat_template:
            raise UserError(f"{self.name} has no chat template. Give plain prompts, or use a chat model.")
        apply = self.tokenizer.apply_chat_template
        for name in options.keys() & (inspect.signature(apply).parameters.keys() - {"tools", "documents"}):
            raise UserError(f"chat_template_kwargs holds the template's variables, and {name} is none. Leave it out.")
        try:
            return apply(turns, add_generation_prompt=is_open, tokenize=False, **options)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"the chat template refuses these messages: {first_line(error)}") from None

    def pad(self, sequences: Sequence[Sequence[int]], side: str = "right") -> tuple[Tensor, Tensor]:
        """Token ids [B, L], and a mask that is true at real tokens."""
        rows = [torch.tensor(sequence, dtype=torch.long) for sequence in sequences]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=side)
        ids = ids.to(self.placement.device, non_blocking=True)
        return ids.masked_fill(ids < 0, self.pad_id), ids >= 0

    @cached_property
    def pad_id(self) -> int:
        """The config's own comes first: by that one, a decoder classifier finds each row's last token."""
        config = self.config.get_text_config()
        named = (getattr(owner, "pad_token_id", None) for owner in (self.config, config, self.tokenizer))
        return next((pad for pad in named if pad is not None and 0 <= pad < config.vocab_size), 0)

    def _open(self, loader: Any, **options: Any) -> Any:
        revision = self.revision
        with self._loading(), _ONE_AT_A_TIME:
            return loader.from_pretrained(self.name, revision=revision, trust_remote_code=False, **options)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the Hub, the parsers and safetensors each raise their own kinds
            cause = first_line(error).rstrip(".")
            raise UserError(f"Cannot load the model {self.name}: {cause}. {_remedy(error)}") from error


def _remedy(error: BaseException) -> str:
    if any(getattr(cause, "errno", None) in UNWRITABLE for cause in (error, error.__cause__)):
        return "Free some disk space, or set HF_HOME to a folder that you can write to."
    if "trust_remote_code" in str(error):
        return "Name a model that needs no custom code."
    return "Check its Hugging Face name or its folder, and that it is a model of this kind."


def hide_loading_bars() -> None:
    """Downloads are still shown."""
    were_downloads_shown = not hub.are_progress_bars_disabled()
    transformers.logging.disable_progress_bar()  # which hides downloads too
    if were_downloads_shown:
        hub.enable_progress_bars()


def by_length(lengths: Sequence[int], max_rows: int, max_tokens: int) -> Iterator[list[int]]:
    """Indices in batches of similar length, longest first, so that little is padding and memory is bounded."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        size = max(1, min(max_rows, max_tokens // max(1, lengths[order[start]])))
        yield order[start : start + size]
        start += size


def positions(is_real: Tensor) -> Tensor:
    """Position ids [B, L] that skip left padding."""
    return (is_real.cumsum(dim=1) - 1).clamp(min=0)


def main_stream(states: Tensor) -> Tensor:
    """A layer's states as [B, L, D]. Gemma 3n keeps several copies of the residual stream, and the first is read."""
    return states[0] if states.ndim == 4 else states
