"""The GSPT-CVAE LightningModule. B texts, Z latent dimensions."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_ctg.data.pairs import Pair, cut
from lit_ctg.errors import UserError
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.generation.loop import Stepper
from lit_ctg.generation.rows import Prompt, Result, Row, check_unicode
from lit_ctg.methods.gspt_cvae.decoding import LatentStepper
from lit_ctg.methods.gspt_cvae.losses import Gaussian, cyclic_beta, importance_nats, kl_divergence
from lit_ctg.methods.gspt_cvae.networks import Bridge, Latent
from lit_ctg.methods.gspt_cvae.options import LatentNetwork, LatentTraining
from lit_ctg.methods.gspt_cvae.settings import LatentSettings
from lit_ctg.methods.gspt_cvae.words import WordModel
from lit_ctg.models.hardware import inference
from lit_ctg.training.pair_writer import PairWriter, Scored, Tuning, perplexities
from lit_ctg.training.tracking import Bars

log = logging.getLogger(__name__)
ESTIMATORS = {"prior_sample": "prior_nats", "elbo": "nats", "importance_weighted": "importance_nats"}
ALIVE_NATS = 0.5  # the least KL, and the least gain from a text's own latent, that counts as use
ENCODED_AT_ONCE, EXAMPLE_SPREAD = 64, 0.3


class GSPTCVAE(PairWriter):
    """A conditional VAE. A graph encoder gives one latent for a text, and a fine-tuned decoder writes under it."""

    takes_control = True
    parts = (WordModel,)
    watched = (
        *(f"train/{name}" for name in ("loss", "reconstruction", "kl", "beta")),
        *(f"val/{name}" for name in ("kl", "own_latent_gain", "active_units")),
        *(f"val/{name}_perplexity_per_token" for name in ("elbo", "prior_sample")),
    )
    page = "lit_ctg.methods.gspt_cvae.page"
    plot_name = "kl_by_dimension"
    generation: LatentSettings

    def __init__(
        self,
        backbone: str = "distilbert/distilgpt2",
        network: LatentNetwork = LatentNetwork(),
        prompted: bool = True,
        fitting: LatentTraining = LatentTraining(),
        tuning: Tuning = Tuning(),
        generation: LatentSettings = LatentSettings(),
        evaluation: Evaluation = Evaluation(metrics=["rouge_l", "dist_2"]),
    ) -> None:
        """Configure the method.

        Args:
            backbone: A GPT-2 or Llama model, by Hugging Face name or folder.
            network: The latent, its encoder and its ways into the decoder.
            prompted: False makes an unconditional VAE of texts alone, with a standard normal prior.
            fitting: The loss, and the learning rates of the new layers.
            tuning: The optimiser, dropout and LoRA of the decoder.
            generation: The checkpoint's defaults for `generate`.
            evaluation: What `validate` and `test` measure, beside the likelihoods and the latent.
        """
        super().__init__(backbone, tuning, generation, evaluation)
        self.save_hyperparameters()
        self.backbone.need_causal("GSPT-CVAE")
        self.prompted, self.separator, self.fitting = prompted, "\n" * prompted, fitting
        self.latent = Latent(self.backbone, self.table, network, prompted)
        self.bridge = Bridge(self.backbone, network)

    # The latents of texts

    def as_pairs(self, texts: Sequence[str], prompts: Sequence[str]) -> list[Pair]:
        """A text beyond the context is cut at its end."""
        check_unicode("".join([*texts, *prompts]))
        ids = zip(self.backbone.plain_ids(prompts), self.backbone.plain_ids(texts), strict=True)
        return [
            cut(prompt if self.prompted else [], text, self.backbone.context, at)
            for at, (prompt, text) in enumerate(ids)
        ]

    def posterior(self, texts: Sequence[str], prompts: Sequence[str] | None = None) -> Gaussian:
        """The mean and log-variance [texts, Z] of each text's latent."""
        pairs = self.as_pairs(texts, prompts or [""] * len(texts))
        with inference():
            found = [
                self.latent.posterior(self.table, pairs[at : at + ENCODED_AT_ONCE])
                for at in range(0, len(pairs), ENCODED_AT_ONCE)
            ]
        return Gaussian(*map(torch.cat, zip(*found, strict=True)))

    # Writing

    def check_settings(self, settings: Any) -> None:
        super().check_settings(settings)
        if settings.blend is not None and not settings.towards:
            raise UserError("--blend needs a second example. Give --towards.")

    def encode(self, prompt: Prompt, settings: Any, strength: float) -> list[int]:
        if settings.towards and not prompt.control:
            raise UserError("--towards needs an example to start from. Give --control.")
        return super().encode(prompt, settings, strength)

    def write(self, rows: Sequence[Row], streaming: bool = False) -> Iterator[Row]:
        """At strength 0 the tuned decoder still writes, under a latent of zeros."""
        return self.steer(rows, streaming)

    def stepper(self, settings: Any) -> Stepper:
        return LatentStepper(self.tuned, self.bridge, self.latent.words, self.draw)

    def draw(self, rows: Sequence[Row]) -> Tensor:
        """[B, Z]: from the prior, or from the posterior of a row's example. Each is encoded once."""
        prompts = list(dict.fromkeys(tuple(row.prompt_ids[1:-1]) for row in rows))
        priors = dict(zip(prompts, torch.stack(self.latent.prior(self.table, prompts), dim=1), strict=True))
        texts = list({text: None for row in rows for text in (row.prompt.control, row.settings.towards) if text})  # type: ignore[attr-defined]
        examples = dict(zip(texts, torch.stack(self.posterior(texts), dim=1) if texts else (), strict=True))
        latents = []
        for row in rows:
            settings: Any = row.settings
            source = examples[row.prompt.control] if row.prompt.control else priors[tuple(row.prompt_ids[1:-1])]
            if settings.towards:
                step = row.sample / (settings.num_samples - 1) if settings.num_samples > 1 else 0.5
                row.notes["blend"] = step if settings.blend is None else settings.blend
                source = source.lerp(examples[settings.towards], row.notes["blend"])
            spread = (EXAMPLE_SPREAD if row.prompt.control else 1) if settings.spread is None else settings.spread
            noise = source.new_tensor(row.random().spawn(1)[0].standard_normal(source.shape[1]))
            latents.append(Gaussian(row.power * source[0], source[1]).draw(min(1, abs(row.power)) * spread * noise))
        return torch.stack(latents)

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
