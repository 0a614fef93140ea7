"""A first stage that teaches the latent to predict a text's words, with no decoder. It is not in the paper."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.pairs import Pair
from lit_ctg.methods.gspt_cvae.losses import kl_divergence
from lit_ctg.methods.gspt_cvae.networks import Latent
from lit_ctg.methods.gspt_cvae.options import LatentNetwork
from lit_ctg.models.hardware import widened
from lit_ctg.models.tuned import omitting_frozen
from lit_ctg.training.module import LossModule


class WordModel(LossModule):
    """Predicts a text's different tokens. Each counts once, since a decoder needs no help to repeat one."""

    usual: Tensor  # [V]: the log of how many texts have each token

    def __init__(
        self,
        backbone: str = "distilbert/distilgpt2",
        network: LatentNetwork = LatentNetwork(),
        prompted: bool = True,
        beta: float = 0.75,
        learning_rate: float = 3e-3,
        words_learning_rate: float = 2e-2,
    ) -> None:
        """Configure the stage.

        Args:
            backbone: The model whose token embeddings are the graph's features.
            network: The latent and its encoder.
            prompted: Whether the texts have prompts.
            beta: The weight of the KL, which it reaches after a third of the stage.
            learning_rate: AdamW's peak rate for the encoder.
            words_learning_rate: That for the words' vectors.
        """
        super().__init__()
        self.save_hyperparameters()
        self.backbone, self.prompted = self.pretrained("backbone", LocalBackbone, backbone), prompted
        self.backbone.need_causal("GSPT-CVAE")
        self.embedding = omitting_frozen(self.backbone.load().get_input_embeddings().requires_grad_(False))
        self.latent = Latent(
            self.backbone, self.embedding.weight, network.replace(word_bias=True), prompted, calibrates=True
        )
        self.register_buffer("usual", torch.zeros(len(self.embedding.weight)))
        self.beta, self.learning_rate, self.words_learning_rate = beta, learning_rate, words_learning_rate

    def on_fit_start(self) -> None:
        data: Any = self.trainer.datamodule  # type: ignore[attr-defined]
        self.latent.calibrate(self.embedding.weight, data)
        self.warm_up_steps = max(1, self.planned_steps() / 3)
        counts = np.full(len(self.usual), 0.1)
        for row in data.corpus.split("train"):
            counts[np.unique(data.pair(row).text)] += 1
        self.usual.copy_(torch.from_numpy(counts).log())

    def losses(self, pairs: list[Pair]) -> dict[str, Tensor]:
        """For each text: the negative ELBO, less the nats that its words would cost with no latent."""
        table, words = self.embedding.weight, [torch.from_numpy(np.unique(pair.text)) for pair in pairs]
        posterior = self.latent.posterior(table, pairs)
        kl = kl_divergence(posterior, self.latent.prior(table, [pair.prompt for pair in pairs]))
        assert self.latent.words is not None
        bias = widened(posterior.draw(torch.randn_like(posterior.mean)) @ self.latent.words.T)
        gains = (self.usual + bias).log_softmax(dim=1) - self.usual.log_softmax(dim=0)
        owners = torch.repeat_interleave(torch.tensor(list(map(len, words))))
        gain = gains[owners, torch.cat(words).long()].sum() / len(pairs)
        beta = self.beta * (min(1, self.global_step / self.warm_up_steps) if self.training else 1)
        return {"loss": beta * kl.mean() - gain, "kl": kl.mean(), "gain": gain}

    def configure_optimizers(self) -> Any:
        return self.adamw(
            self.learning_rate, 0.1, rates={nn.ParameterList([self.latent.words]): self.words_learning_rate}
        )
