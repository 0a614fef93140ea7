"""Looking one token ahead: many candidates for the next token, in one cached pass."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from lit_ctg.errors import UserError
from lit_ctg.generation.cache import is_buffered
from lit_ctg.generation.rows import Row
from lit_ctg.generation.steppers import CausalStepper
from lit_ctg.models.hardware import widened

# Config keys of attention that counts slots in the cache, where siblings would stand at different places.
SLOT_BASED = ("alibi", "attn_config", "window_size", "attention_chunk_size", "slow_but_exact")


class SiblingStepper(CausalStepper):
    """Call `look_ahead` before every `step`. `layers` must end with the model's last."""

    def start(self, rows: Sequence[Row]) -> Tensor:
        scores = super().start(rows)
        config = self.model.config.get_text_config()
        is_slot_based = any(getattr(config, key, None) not in (None, False) for key in SLOT_BASED)
        if is_slot_based or config.model_type == "bloom" or not is_buffered(self.cache):
            raise UserError(
                f"The attention of {self.backbone.name} cannot score candidates in one pass. Use --rule fast."
            )
        # Some models scale or cap their logits after the output layer; those take the slower path in `step`.
        self.has_plain_head = torch.allclose(self._logits(), scores, atol=1e-3, rtol=torch.finfo(self.hidden.dtype).eps)
        return scores

    def look_ahead(self, candidates: Tensor) -> Tensor:
        """The state [B, K, F] that each of the candidates [B, K] would lead to."""
        output = self.model.base_model(
            input_ids=candidates,
            attention_mask=self._masks(candidates.shape[1]),
            position_ids=self.is_real.sum(dim=1, keepdim=True).expand_as(candidates),
            cache=self.cache,
            use_cache=True,
            output_hidden_states=self.layers,
        )
        self.candidates, self.ahead = candidates, self.states(output, candidates.shape[1])
        return self.ahead

    def step(self, tokens: Tensor) -> Tensor:
        won = self.candidates == tokens[:, None]  # [B, K]
        if not (self.has_plain_head and won.any(dim=1).all()):
            self.cache.crop(-won.shape[1])
            return super().step(tokens)
        # Every winner was a candidate, so its keys, values and state are already there.
        each, winner = won.nonzero(as_tuple=True)
        past = self.is_real.shape[1]
        for layer in self.cache.layers:
            for buffer in layer.buffers:
                buffer[each, :, past] = buffer[each, :, past + winner]
        self.cache.crop(1 - won.shape[1])
        self.is_real = pad(self.is_real, (0, 1), value=True)
        self.hidden = self.ahead[each, winner]
        return self._logits()

    def keep(self, index: Tensor) -> None:
        super().keep(index)
        self.candidates, self.ahead = self.candidates[index], self.ahead[index]

    def _logits(self) -> Tensor:
        width = self.backbone.embedding_size
        return widened(self.model.get_output_embeddings()(self.hidden[:, -width:].contiguous()))

    def _masks(self, count: int) -> Tensor | dict[str, Tensor]:
        config = self.model.config.get_text_config()
        window = getattr(config, "sliding_window", None)
        if window and getattr(config, "layer_types", None):
            return {"full_attention": self._mask(count, None), "sliding_attention": self._mask(count, window)}
        return self._mask(count, window)

    def _mask(self, count: int, window: int | None) -> Tensor:
        """[B, 1, K, past + K]: a candidate sees the text and itself. Additive, as eager attention misreads booleans."""
        rows, past = self.is_real.shape
        sees_past = self.is_real.clone()
        sees_past[:, : max(0, past + 1 - window) if window else 0] = False
        itself = torch.eye(count, dtype=torch.bool, device=sees_past.device)
        sees = torch.cat([sees_past[:, None].expand(rows, count, past), itself.expand(rows, count, count)], dim=2)
        dtype = self.hidden.dtype
        return torch.zeros_like(sees, dtype=dtype).masked_fill_(~sees, torch.finfo(dtype).min)[:, None]
