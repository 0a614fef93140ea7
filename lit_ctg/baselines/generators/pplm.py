"""A classifier whose gradients move the backbone's cache. B rows, L positions so far."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus
from transformers import DynamicCache

from lit_ctg.baselines.generators.labels import LabelGenerator
from lit_ctg.baselines.settings import GPT2
from lit_ctg.engine.requests import Batch, Output, Request
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.rows import Row
from lit_ctg.generation.settings import Settings
from lit_ctg.models.hardware import Placement
from lit_ctg.models.holder import derived
from lit_ctg.models.pretrained import positions

KL_WEIGHT, FUSION = 0.01, 0.95
Past = list[Tensor]  # for each layer, keys and values stacked: [2, B, heads, L, head size]


class PerturbingGenerator(LabelGenerator[Settings]):
    def __init__(
        self,
        backbone: str = GPT2,
        label: str = "positive",
        iterations: int = 10,
        learning_rate: float = 1e-2,
        generation: Settings = Settings(strength_unit=0.03, batch_size=32),
        evaluation: Evaluation = Evaluation(),
    ) -> None:
        """Configure the method.

        Args:
            backbone: The frozen model to steer.
            label: The class to aim at.
            iterations: Gradient steps for each token.
            learning_rate: AdamW's peak rate for the classifier, which is linear in the mean last state.
            generation: The defaults for `generate`.
            evaluation: What `validate` and `test` measure.
        """
        super().__init__(backbone, label, learning_rate, generation, evaluation)
        self.keep_arguments(locals())
        self.iterations = iterations
        self.head = nn.Linear(self.backbone.embedding_size, 1)
        nn.init.zeros_(self.head.weight)

    @derived
    def differentiable(self) -> Any:
        """The stock backbone, never in half precision: the steps are smaller than its rounding."""
        placement = Placement(self.placement.device, self.head.weight.dtype)
        return LocalBackbone(self.backbone.name, self.backbone.revision, placement).load().requires_grad_(False)

    def route(self, row: Row) -> None:
        row.batch = self.batch

    def batch(self) -> Batch:
        return _Perturbing(self)


class _Perturbing:
    """A batch whose cache takes gradients."""

    def __init__(self, module: PerturbingGenerator) -> None:
        self.module, self.model = module, module.differentiable
        self.embeddings = self.model.get_input_embeddings().weight

    def start(self, requests: Sequence[Request], layers: Sequence[int], window: int) -> Output:
        ids, is_real = self.module.backbone.pad([request.prompt_ids for request in requests], side="left")
        # One more column of padding, so that a prompt of one token has a past too.
        ids, self.is_real = pad(ids, (1, 0)), pad(is_real[:, :-1], (1, 0))
        _, states, self.past = self._forward(self.embeddings[ids[:, :-1]], [], self.is_real)
        self.plain_past, self.summed = self.past, (states * self.is_real[..., None]).sum(dim=1)
        self.sizes = states.new_tensor([request.power for request in requests])[:, None, None, None]
        return self.step(ids[:, -1], layers)

    def keep(self, index: Tensor) -> None:
        self.past, self.plain_past = ([layer[:, index] for layer in past] for past in (self.past, self.plain_past))
        self.is_real, self.summed, self.sizes = self.is_real[index], self.summed[index], self.sizes[index]

    def step(self, tokens: Tensor, layers: Sequence[int]) -> Output:
        self.is_real = pad(self.is_real, (0, 1), value=True)
        token = self.embeddings[tokens][:, None]
        plain, state, self.plain_past = self._forward(token, self.plain_past, self.is_real)
        for _ in range(self.module.iterations):
            with torch.enable_grad():
                past = [layer.detach().requires_grad_() for layer in self.past]
                gradients = torch.autograd.grad(self._loss(token, past, plain), past)
            # Each row's gradient is normalised alone, layer by layer, so its batch cannot change its text.
            norms = [
                torch.linalg.vector_norm(gradient, dim=(0, 2, 3, 4))[:, None, None, None] for gradient in gradients
            ]
            self.past = [x - self.sizes * g / (n + 1e-15) for x, g, n in zip(self.past, gradients, norms, strict=True)]
        shifted, _, self.past = self._forward(token, self.past, self.is_real)  # the shift stays for later tokens
        self.summed = self.summed + state[:, 0]
        return Output(FUSION * shifted + (1 - FUSION) * plain, {})

    def _loss(self, token: Tensor, past: Past, plain: Tensor) -> Tensor:
        """The classifier reads the text and one expected token more; a KL term holds the distribution near plain."""
        shifted, state, _ = self._forward(token, past, self.is_real)
        expected = (shifted.exp() @ self.embeddings)[:, None]
        ahead = self._forward(expected, self.plain_past, pad(self.is_real, (0, 1), value=True), with_logits=False)[1]
        mean = (self.summed + state[:, 0] + ahead[:, 0]) / (self.is_real.sum(dim=1, keepdim=True) + 1)
        return softplus(-self.module.head(mean)).sum() + KL_WEIGHT * (shifted.exp() * (shifted - plain)).sum()

    def _forward(
        self, inputs: Tensor, past: Past, is_real: Tensor, with_logits: bool = True
    ) -> tuple[Tensor, Tensor, Past]:
        """The next token's log-probabilities, the last layer's states, and the longer past."""
        cache = DynamicCache()
        for index, (keys, values) in enumerate(past):
            cache.update(keys, values, index)
        output = self.model(
            inputs_embeds=inputs,
            attention_mask=is_real,
            position_ids=positions(is_real)[:, -inputs.shape[1] :],
            cache=cache,
            use_cache=True,
            logits_to_keep=1 if with_logits else is_real.new_empty(0, dtype=torch.long),
            output_hidden_states=[-1],
        )
        layers: Any = cache.layers
        longer = [] if torch.is_grad_enabled() else [torch.stack([layer.keys, layer.values]) for layer in layers]
        return output.logits.flatten(1).log_softmax(dim=1), output.hidden_states[-1], longer
