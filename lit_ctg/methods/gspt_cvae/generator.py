"""A trained GSPT-CVAE, which encodes texts and writes under a latent. B texts, Z latent dimensions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lit_ctg.errors import UserError
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.generation.pair_generator import PairGenerator, Tuning
from lit_ctg.generation.pairs import Pair, cut
from lit_ctg.generation.prompts import Prompt, check_unicode
from lit_ctg.generation.rows import Row
from lit_ctg.methods.gspt_cvae.decoding import LatentBatch
from lit_ctg.methods.gspt_cvae.losses import Gaussian
from lit_ctg.methods.gspt_cvae.networks import Bridge, Latent
from lit_ctg.methods.gspt_cvae.options import LatentNetwork, LatentTraining
from lit_ctg.methods.gspt_cvae.settings import LatentSettings
from lit_ctg.models.hardware import inference

ENCODED_AT_ONCE, EXAMPLE_SPREAD = 64, 0.3


class LatentGenerator(PairGenerator[LatentSettings]):
    takes_control = True
    steers_at_zero = True  # the tuned decoder still writes, under a latent of zeros
    page = "lit_ctg.methods.gspt_cvae.page"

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
        self.keep_arguments(locals())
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

    def check_settings(self, settings: LatentSettings) -> None:
        super().check_settings(settings)
        if settings.blend is not None and not settings.towards:
            raise UserError("--blend needs a second example. Give --towards.")

    def encode(self, prompt: Prompt, settings: LatentSettings, strength: float) -> list[int]:
        if settings.towards and not prompt.control:
            raise UserError("--towards needs an example to start from. Give --control.")
        return super().encode(prompt, settings, strength)

    def route(self, row: Row) -> None:
        row.model, row.batch = self.tuned, self.batch

    def batch(self) -> LatentBatch:
        return LatentBatch(self.tuned, self.bridge, self.latent.words, self.draw)

    def draw(self, rows: Sequence[Row]) -> Tensor:
        """[B, Z]: from the prior, or from the posterior of a row's example. Each is encoded once."""
        prompts = list(dict.fromkeys(tuple(row.prompt_ids[1:-1]) for row in rows))
        priors = dict(zip(prompts, torch.stack(self.latent.prior(self.table, prompts), dim=1), strict=True))
        texts = list({text: None for row in rows for text in (row.control, self.settings_of(row).towards) if text})
        examples = dict(zip(texts, torch.stack(self.posterior(texts), dim=1) if texts else (), strict=True))
        latents = []
        for row in rows:
            settings = self.settings_of(row)
            source = examples[row.prompt.control] if row.prompt.control else priors[tuple(row.prompt_ids[1:-1])]
            if settings.towards:
                step = row.sample / (settings.num_samples - 1) if settings.num_samples > 1 else 0.5
                row.notes["blend"] = step if settings.blend is None else settings.blend
                source = source.lerp(examples[settings.towards], row.notes["blend"])
            spread = (EXAMPLE_SPREAD if row.prompt.control else 1) if settings.spread is None else settings.spread
            noise = source.new_tensor(row.random().spawn(1)[0].standard_normal(source.shape[1]))
            latents.append(Gaussian(row.power * source[0], source[1]).draw(min(1, abs(row.power)) * spread * noise))
        return torch.stack(latents)
