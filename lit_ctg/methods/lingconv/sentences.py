"""LingConv's networks, and its work on single sentences. B rows, P source tokens, L written ones, D features."""

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

from torch import Tensor
from torch.nn.functional import pad

from lit_ctg.engine.scheduler import Pipeline
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.files import digest
from lit_ctg.generation.pair_generator import PairGenerator, Scored, Tuning
from lit_ctg.methods.lingconv.attributes import named
from lit_ctg.methods.lingconv.decoding import AimedBatch, Draft, Sentence
from lit_ctg.methods.lingconv.english import untokenised, usual_spellings
from lit_ctg.methods.lingconv.extractor import Extractor, Vectors
from lit_ctg.methods.lingconv.networks import FLAN_T5, Discriminator, Injection, Injector, SemanticModule, need_t5
from lit_ctg.methods.lingconv.options import Extraction
from lit_ctg.methods.lingconv.scale import Scale
from lit_ctg.methods.lingconv.settings import ParaphraseSettings
from lit_ctg.models.hardware import inference
from lit_ctg.models.likelihood import scored_logits
from lit_ctg.models.pretrained import by_length

log = logging.getLogger(__name__)
CHECKED_TOKENS = 2048
LONGEST_SENTENCE = 100  # tokens, as in training


class SentenceWriter(PairGenerator[ParaphraseSettings]):
    def __init__(
        self,
        backbone: str = FLAN_T5,
        injection: Injection = "countdown",
        extraction: Extraction = Extraction(),
        checker_layers: int | None = 3,
        injector_learning_rate: float = 1e-3,
        tuning: Tuning = Tuning(),
        generation: ParaphraseSettings = ParaphraseSettings(),
        evaluation: Evaluation = Evaluation(metrics=["bleu", "dist_2"]),
    ) -> None:
        """Configure the method.

        Args:
            backbone: A T5 model, by Hugging Face name or folder.
            injection: How the target reaches the model. `start` adds it to the decoder's first embedding, as in the
                paper. `countdown` adds it at every position, with what is left to write. `prefix` is QCPG's.
            extraction: The extractor's word lists.
            checker_layers: The encoder layers of the discriminator and the semantic module. None is all.
            injector_learning_rate: For the layers that carry the target.
            tuning: The optimiser, dropout and LoRA of the T5 model.
            generation: The checkpoint's defaults for `generate`.
            evaluation: What `validate` and `test` measure, beside the attribute error.
        """
        super().__init__(backbone, tuning, generation, evaluation)
        self.keep_arguments(locals())
        need_t5(self.backbone)
        self.extraction, self.injector_learning_rate, self.record = extraction, injector_learning_rate, dict[str, Any]()
        self.scale, self.injector = Scale(), Injector(injection, self.backbone, self.table)
        self.discriminator = Discriminator(self.backbone, checker_layers)
        self.semantic = SemanticModule(self.backbone, checker_layers)
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Quality control's networks are trained in stages of their own."""
        super().train(mode)
        for checker in (self.discriminator, self.semantic):
            checker.eval().requires_grad_(False)
        return self

    def tensor(self, values: Vectors) -> Tensor:
        return self.scale.mean.new_tensor(values)

    # Measuring

    @cached_property
    def extractor(self) -> Extractor:
        has_own = self.extraction.ages or self.extraction.common_words
        extractor = Extractor(self.extraction, None if has_own else self.record.get("lists"))
        if self.record and self.record["identity"] != extractor.identity:
            log.warning(
                "The checkpoint's extractor was %s, and this one is %s. Its attributes may differ.",
                self.record["identity"],
                extractor.identity,
            )
        return extractor

    @cached_property
    def spellings(self) -> dict[str, str]:
        return usual_spellings(self.backbone.tokenizer.get_vocab())

    def measure(self, texts: Sequence[str], exact: bool = True) -> list[dict[str, float]]:
        """Each text's attributes, by the extractor or else as the discriminator estimates them."""
        if exact:
            return self.extractor(texts)
        with inference():
            found = self.discriminator([[*ids[:LONGEST_SENTENCE], self.end] for ids in self.backbone.plain_ids(texts)])
        return [named(vector) for vector in self.scale.raw(found).tolist()]

    # Writing

    def at_strength(self, own: Vectors, target: Vectors, power: float) -> Vectors:
        return own + power * (target - own)

    def draft(
        self,
        sentence: Sentence,
        reach: float = 1,
        number: int = 0,
        settings: ParaphraseSettings | None = None,
        embedded: Tensor | None = None,
    ) -> Draft:
        row, aim = sentence.row, sentence.own + reach * (sentence.target - sentence.own)
        draw = int(digest(sentence.span, number), 16)
        ids, settings = self.opening(sentence.ids), settings or sentence.settings
        own: dict[str, Any] = {"sentence": sentence, "aim": aim, "embedded": embedded, "steering": row.steering}
        return Draft(self.tuned, ids, settings, row.prompt, row.strength, row.sample, draw, batch=self.batch, **own)

    def embed_source(self, draft: Draft) -> Tensor:
        """[P, D]"""
        ids, is_real = self.backbone.pad([draft.prompt_ids])
        return self.injector.source(self.table[ids], is_real, self.tensor(draft.aim[None]), self.scale)[0][0]

    def batch(self) -> AimedBatch:
        return AimedBatch(self.tuned, self.injector, self.scale, self.embed_source)

    def decode(self, drafts: list[Draft]) -> Pipeline[list[Draft]]:
        yield drafts
        for draft in drafts:
            draft.text = untokenised(draft.text)
        return drafts

    def same_meaning(self, drafts: Sequence[Draft]) -> list[float]:
        """For drafts that ended."""
        found: dict[int, float] = {}
        for batch in by_length(
            [len(draft.prompt_ids) + len(draft.tokens) for draft in drafts], len(drafts), CHECKED_TOKENS
        ):
            log_odds = self.semantic.log_odds(
                [drafts[at].sentence.ids for at in batch], [drafts[at].tokens[:-1] for at in batch]
            )
            found.update(zip(batch, log_odds.sigmoid().tolist(), strict=True))
        return [found[at] for at in range(len(drafts))]

    def objection(self, draft: Draft) -> str | None:
        if not draft.sentence.settings.faithful:
            return None if draft.text else "was empty"
        if draft.finish_reason != "stop":
            return "did not end within --max_new_tokens"
        return (
            "was the same" if draft.sentence.facts.is_same(draft.text) else draft.sentence.facts.objection(draft.text)
        )

    def teach(
        self, model: Any, source: Tensor, has_source: Tensor, ids: Tensor, is_real: Tensor, aims: Tensor, own: Tensor
    ) -> Scored:
        """Predict the ids [B, L] from a source's embeddings [B, P, D], in one pass."""
        before = pad(ids[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
        added = self.injector(aims, own, self.injector.counts[before].cumsum(dim=1), 0, self.scale)
        inputs = {
            "inputs_embeds": source.to(model.dtype),
            "decoder_inputs_embeds": (self.table[before] + added).to(model.dtype),
        }
        found = scored_logits(model, is_real, **inputs, attention_mask=has_source, use_cache=False)
        return Scored(*found, ids[is_real], is_real.sum(dim=1).tolist())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.record = checkpoint.get("extractor", self.record)
