"""The base of what a checkpoint opens as: trained weights, beside the frozen models that they belong to."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import nn

from lit_ctg.errors import UserError
from lit_ctg.models.hardware import Placement
from lit_ctg.models.pretrained import Pretrained


class Pin(NamedTuple):
    name: str
    revision: str


_pins: ContextVar[dict[str, Pin] | None] = ContextVar("pins", default=None)


@contextmanager
def pinned(pins: dict[str, Pin]) -> Iterator[None]:
    """Modules built inside take their pretrained models at a checkpoint's revisions."""
    token = _pins.set(pins)
    try:
        yield
    finally:
        _pins.reset(token)


class derived[Value](cached_property[Value]):
    """A cached property that is dropped whenever the module's weights or placement change."""


class ModelHolder(nn.Module):
    training_state: ClassVar[tuple[str, ...]] = ()  # parts of a checkpoint's weights that it has no use for
    registry: ClassVar[dict[str, type[ModelHolder]]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        ModelHolder.registry[cls.class_path()] = cls

    @classmethod
    def class_path(cls) -> str:
        return f"{cls.__module__}.{cls.__qualname__}"

    def __init__(self) -> None:
        super().__init__()
        self.placement = Placement()
        self.needed: dict[str, Pretrained] = {}  # what a checkpoint cannot do without, by role
        self.helpers: list[Pretrained] = []  # rewards and judges
        self.register_load_state_dict_post_hook(ModelHolder._drop_derived)

    @property
    def hparams(self) -> Any:
        return vars(self).setdefault("_hparams", {})

    def keep_arguments(self, given: dict[str, Any]) -> None:
        """Lightning's `save_hyperparameters`, without Lightning. A constructor passes its `locals()`."""
        _, *names = inspect.signature(given["__class__"].__init__).parameters
        self.hparams.update({name: given[name] for name in names})

    def _drop_derived(self, *_: Any) -> None:
        for name in [name for name in vars(self) if isinstance(getattr(type(self), name, None), derived)]:
            del vars(self)[name]

    def pretrained[Frozen: Pretrained](self, role: str, kind: type[Frozen], name: str) -> Frozen:
        """A frozen model that the trained weights belong to. Checkpoints name its revision."""
        pin = (_pins.get() or {}).get(role)
        self.needed[role] = model = kind(name, pin.revision if pin and pin.name == name else None)
        if pin:
            _check_same(model, pin)
        return model

    def helper[Frozen: Pretrained](self, kind: type[Frozen], name: str) -> Frozen:
        """A frozen model for training or judging. It is fetched on first use, so `generate` never needs it."""
        for model in (*self.needed.values(), *self.helpers):
            if isinstance(model, kind) and model.name == name:
                return model
        self.helpers.append(added := kind(name, placement=self.placement))
        return added

    def place(self, device: str = "auto", dtype: str = "float32") -> Self:
        """Move to a device. Frozen models take `dtype`; trained weights never go below float32."""
        self._place_frozen(Placement.named(device, dtype))
        return self.to(self.placement.device, torch.promote_types(self.placement.dtype, torch.float32))

    def _place_frozen(self, placement: Placement) -> None:
        for model in self.needed.values() if placement.dtype == torch.float16 else ():
            model.refuse_float16()
        self.placement = placement
        self._drop_derived()
        for model in (*self.needed.values(), *self.helpers):
            model.place(placement)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for role, pin in checkpoint["lit_ctg"]["pretrained"].items():
            if role in self.needed:
                _check_same(self.needed[role], Pin(*pin))


def _check_same(model: Pretrained, pin: Pin) -> None:
    if not model.has_revision(pin.revision):
        raise UserError(
            f"The checkpoint was trained with {pin.name} at revision {pin.revision}, and works with that model alone. "
            f"{model.name} is another model. Use the first, or train again with this one."
        )
