"""The GSPT-CVAE LightningModule. B texts, Z latent dimensions."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_ctg.generation.pair_generator import Scored
from lit_ctg.generation.pairs import Pair
from lit_ctg.generation.prompts import Result
from lit_ctg.methods.gspt_cvae.generator import LatentGenerator
from lit_ctg.methods.gspt_cvae.losses import Gaussian, cyclic_beta, importance_nats, kl_divergence
from lit_ctg.methods.gspt_cvae.words import WordModel
from lit_ctg.training.pair_writer import PairWriter, perplexities
from lit_ctg.training.tracking import Bars

log = logging.getLogger(__name__)
ESTIMATORS = {"prior_sample": "prior_nats", "elbo": "nats", "importance_weighted": "importance_nats"}
ALIVE_NATS = 0.5  # the least KL, and the least gain from a text's own latent, that counts as use


class GSPTCVAE(LatentGenerator, PairWriter):
    """A conditional VAE. A graph encoder gives one latent for a text, and a fine-tuned decoder writes under it."""

    parts = (WordModel,)
    watched = (
        *(f"train/{name}" for name in ("loss", "reconstruction", "kl", "beta")),
        *(f"val/{name}" for name in ("kl", "own_latent_gain", "active_units")),
        *(f"val/{name}_perplexity_per_token" for name in ("elbo", "prior_sample")),
    )
    plot_name = "kl_by_dimension"

    # Likelihoods

    def under(self, model: Any, pairs: Sequence[Pair], latents: Tensor, whole: bool = False) -> Scored:
        scored = self.score(model, pairs, self.bridge(latents), whole)
        each = latents.repeat_interleave(torch.tensor(scored.counts, device=self.device), dim=0)
        return scored._replace(logits=self.bridge.favour(scored.logits, scored.states, each, self.latent.words))

    def distributions(self, pairs: Sequence[Pair]) -> tuple[Gaussian, Gaussian]:
        return self.latent.posterior(self.table, pairs), self.latent.prior(self.table, [pair.prompt for pair in pairs])

    def estimates(self, pairs: Sequence[Pair], samples: int | None = None) -> dict[str, Tensor]:
        """`nats` is the negative ELBO. A text's draws depend on its number alone; it borrows its neighbour's latent."""
        if samples is None:
            samples = self.fitting.importance_samples if self._trainer and self.trainer.testing else 1
        (posterior, prior), size = self.distributions(pairs), self.latent.network.size
        draws = [np.random.default_rng(pair.number).standard_normal((samples, size)) for pair in pairs]
        noise, kl = prior.mean.new_tensor(np.stack(draws, axis=1)), kl_divergence(posterior, prior)
        latents = posterior.draw(noise)  # [samples, B, Z]

        def nats(given: Tensor) -> Tensor:
            return self.under(self.tuned.model, pairs, given).nats()

        own = torch.stack([nats(sample) for sample in latents])
        found = {
            "nats": own.mean(dim=0) + kl,
            "prior_nats": nats(prior.draw(noise[0])),
            "kl": kl,
            "own_latent_gain": nats(latents[0].roll(1, dims=0)) - own[0] if len(pairs) > 1 else kl * torch.nan,
            "shift": (posterior.mean - prior.mean) / (prior.log_variance / 2).exp(),
        }
        if samples > 1:
            found["importance_nats"] = importance_nats(
                prior.log_density(latents) - posterior.log_density(latents) - own
            )
        return found

    def summarise(self, measured: dict[str, Tensor]) -> dict[str, Tensor]:
        scores = {
            "loss": measured["nats"].sum() / measured["tokens"].sum(),
            "kl": measured["kl"].mean(),
            "own_latent_gain": measured["own_latent_gain"].nanmean(),
            "active_units": (measured["shift"].var(dim=0, correction=0) > 0.01).sum(),
        }
        for estimator, name in ESTIMATORS.items():
            scores |= perplexities(estimator, measured[name].sum(), measured) if name in measured else {}
        if min(scores["kl"], scores["own_latent_gain"]) < ALIVE_NATS and self.trainer.is_global_zero:
            log.warning(
                "\nWARNING: THE LATENT IS DEAD. The KL is %.2f nats a text, and a text's own latent gains %.2f over "
                "another's, so examples will not steer. Train for longer, with a `words` stage and fitting.loss elbo.",
                scores["kl"],
                scores["own_latent_gain"],
            )
        return scores

    def plot(self, results: list[Result]) -> Bars:
        pairs = self.as_pairs(
            [result.columns["reference"] for result in results], [result.context for result in results]
        )
        apart = (Gaussian(*(part[..., None] for part in found)) for found in self.distributions(pairs))
        return {f"{at:03}": nats for at, nats in enumerate(kl_divergence(*apart).mean(dim=0).tolist())}

    # Training

    def on_fit_start(self) -> None:
        super().on_fit_start()
        self.latent.calibrate(self.table, self.trainer.datamodule)  # type: ignore[attr-defined]
        self.cycle = self.fitting.cycle_steps or max(1, self.planned_steps() // 4)

    def training_step(self, pairs: list[Pair], batch_idx: int) -> Tensor:
        fitting, (posterior, prior) = self.fitting, self.distributions(pairs)
        is_published, kl = fitting.loss == "published", kl_divergence(posterior, prior).mean()
        scored = self.under(self.model, pairs, posterior.draw(torch.randn_like(prior.mean)), whole=is_published)
        nats = scored.nats().sum() / len(scored.targets)
        beta = cyclic_beta(self.global_step, self.cycle, fitting.lowest_beta)
        weight = beta if is_published else beta * len(pairs) / len(scored.targets)
        loss = nats + weight * kl.clamp(min=fitting.free_nats)
        self.log_dict({"train/loss": loss, "train/kl": kl}, prog_bar=True)
        self.log_dict({"train/reconstruction": nats, "train/beta": beta})
        return loss

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        if self.global_step < self.fitting.frozen_steps:
            self.model.zero_grad()

    def rates(self) -> dict[Any, float]:
        return {
            self.latent: self.fitting.latent_learning_rate,
            self.latent.encoder: self.fitting.encoder_learning_rate,
            self.bridge: self.fitting.bridge_learning_rate,
        }
