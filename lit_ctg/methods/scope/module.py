"""The ScoPE LightningModule: the editor's training. Its generation is in `generator`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lit_ctg.engine.scheduler import complete
from lit_ctg.errors import UserError
from lit_ctg.generation.drafts import DraftRequest
from lit_ctg.generation.prompts import Result
from lit_ctg.generation.replies import REFUSED
from lit_ctg.generation.thinking import think
from lit_ctg.methods.scope.data import Pairs, ScopeData
from lit_ctg.methods.scope.generator import BlockEditor
from lit_ctg.methods.scope.judging import EditJudge, Memo
from lit_ctg.methods.scope.lexicon import classifier_odds, target_odds
from lit_ctg.methods.scope.losses import dense_loss, weighted_likelihood
from lit_ctg.methods.scope.networks import NEVER, draw, edit_logits
from lit_ctg.methods.scope.scorer import ROBERTA_ADAM
from lit_ctg.models.hardware import inference
from lit_ctg.scoring.masked import MaskedModel, logits_at
from lit_ctg.training.controller import Controller
from lit_ctg.training.module import from_all_processes
from lit_ctg.training.shards import Shard
from lit_ctg.training.tracking import Bars

STRIDE, PHASES = 7, 2  # for `dense`, the scorer masks every seventh token at once, in two copies of each pair


class ScoPE(BlockEditor, Controller):
    """A backbone writes a block, the editor substitutes tokens in it, and the backbone goes on from the result."""

    training_options = ("fitting", "scorer", "classifier", "classifier_label")
    plot_name = "lexicon"
    is_started: Tensor

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.teacher = self.helper(MaskedModel, self.hparams["scorer"] or self.reads_with.name)
        self.watched += ("train/changed_1", "train/gain_1") * (self.fitting.loss != "dense")
        self.register_buffer("is_started", torch.tensor(False))
        self.memo: Memo = {}

    def check(self) -> dict[str, str]:
        self.check_settings(self.generation)
        if self.teacher.tokenizer.get_vocab() != self.reads_with.tokenizer.get_vocab():
            raise UserError(
                "model.scorer and model.editor have different vocabularies. Tune the scorer from the editor."
            )
        return super().check() | {"backbone": self.backbone_identity(self.generation)["revision"]}

    # Pairs

    def sample_step(self, shard: Shard) -> dict[str, Tensor]:
        rows = self.rows(
            shard.prompts(),
            strength=1,
            num_samples=1,
            max_new_tokens=self.longest_block + 1,
            truncate=True,
            seed=self.seed,
        )
        counts = shard.random.integers(2, self.longest_block + 1, len(rows), endpoint=True).tolist()
        counts = [
            count if row.prompt.content else self.longest_block + 1 for row, count in zip(rows, counts, strict=True)
        ]
        requests = [DraftRequest(row, "", count, at_least=count) for row, count in zip(rows, counts, strict=True)]
        requests.sort(key=lambda request: request.tokens)  # a batch's rows then end together
        size, reader, pairs, starts = self.generation.batch_size, self.reads_with, [], []
        complete(think(self.backbone, rows), size)
        drafter = self.drafter(self.settings_of(rows[0]))
        for batch in (requests[at : at + size] for at in range(0, len(requests), size)):
            for request, draft in zip(batch, complete(drafter.draft(batch), size), strict=True):
                if draft.error and draft.error != REFUSED:
                    raise UserError(f"A pair failed. {draft.error.replace('--resume', '--ckpt_path last')}")
                prefix, block = (reader.split(text).ids for text in (str(request.row.prompt.content), draft.text))
                block = block[: self.longest_block + 1]
                if len(block) > 1:  # an endpoint cannot be kept from ending the text
                    pairs.append(reader.wrap(prefix[len(block) + 2 - reader.window :] + block))
                    starts.append(len(pairs[-1]) - len(block) - 1)
        columns = {"ids": [token for ids in pairs for token in ids], "lengths": list(map(len, pairs)), "starts": starts}
        return {name: torch.tensor(values, dtype=torch.int32) for name, values in columns.items()}

    # Training

    def on_fit_start(self) -> None:
        """A trained editor that is being adapted keeps its weights and its lexicon."""
        if self.is_started:
            return
        self.model.load_state_dict(self.teacher.load().float().state_dict())
        self.lexicon.copy_(self.count_lexicon(self.trainer.datamodule))  # type: ignore[attr-defined]
        self.is_started.fill_(True)

    def count_lexicon(self, data: ScopeData) -> Tensor:
        lexicon = target_odds(data)
        if self.reward and self.reward.label != self.label:  # the classifier stands for a second attribute
            lexicon += self.fitting.classifier_weight * classifier_odds(
                data, lambda ids: self._classify(ids, "log_odds")
            )
        return lexicon

    def _classify(self, texts: list[list[int]], output: str = "logit") -> Tensor:
        assert self.reward is not None
        classifier, decoded = self.classifier, self.reads_with.tokenizer.batch_decode(texts, skip_special_tokens=True)
        return classifier.scores(decoded, self.reward.label, output)

    def logits(self, ids: Tensor, is_real: Tensor, is_open: Tensor) -> Tensor:
        return edit_logits(self.model, self.keep, self.banned, ids, is_real, is_open)

    def weighted_loss(self, batch: Pairs, supplied: Sequence[Tensor] | None = None) -> tuple[Tensor, dict[str, Tensor]]:
        """The paper's algorithm 3. `supplied` takes the place of each round's sampled tokens."""
        fitting, ids = self.fitting, batch.ids
        classify = (lambda texts: fitting.classifier_weight * self._classify(texts)) if self.reward else None
        judge = EditJudge(
            self.teacher, classify, fitting.repetition, ids, batch.is_real, batch.numbers.tolist(), self.memo
        )
        losses, seen = [], {}
        for number in range(fitting.rounds):
            logits = self.logits(ids, batch.is_real, batch.is_open)
            cumulative = logits.detach().softmax(dim=1).cumsum(dim=1)
            tokens = supplied[number][batch.is_open] if supplied else draw(cumulative, torch.rand_like(logits[:, :1]))
            edited, is_changed = ids.masked_scatter(batch.is_open, tokens), tokens != ids[batch.is_open]
            gains = judge.gains(ids, edited)
            losses.append(weighted_likelihood(logits[is_changed], tokens[is_changed], gains))
            seen[f"changed_{number + 1}"] = is_changed.float().mean()
            seen[f"gain_{number + 1}"] = gains.sum().float().to(self.device) / max(1, len(gains))
            ids = edited
        self.learnt = judge.learnt
        return torch.stack(losses).mean() / batch.is_real.sum(), seen

    def dense_loss(self, batch: Pairs, phases: Tensor) -> Tensor:
        """In the prefix too, which costs no further pass of the editor."""
        ids, is_real, steps = batch.ids, batch.is_real, torch.arange(batch.ids.shape[1], device=batch.ids.device)
        is_inside = (steps > 0) & (steps < is_real.sum(dim=1, keepdim=True) - 1) & ~self.banned[ids]
        masks = torch.stack([is_inside & (steps % STRIDE == phase) for phase in phases.tolist()])  # [copies, B, L]
        masked = ids.masked_fill(masks, self.reads_with.tokenizer.mask_token_id).flatten(0, 1)
        with inference():
            targets = logits_at(self.teacher.model, masked, is_real.repeat(len(masks), 1), masks.flatten(0, 1))
            targets = targets.masked_fill_(self.banned, NEVER)[masks.flatten(1).nonzero()[:, 1].argsort()]
        logits = self.logits(ids, is_real, masks.any(dim=0))
        return dense_loss(logits, targets) / max(1, len(logits))

    def training_step(self, batch: Pairs, batch_idx: int) -> Tensor:
        if self.fitting.loss == "dense":
            loss = self.dense_loss(batch, _phases(int(torch.randint(STRIDE, ()))))
        else:
            loss, seen = self.weighted_loss(batch)
            self.log_dict({f"train/{name}": value for name, value in seen.items()})
            # Shared and saved, since a score that is computed again in another batch may round differently.
            self.memo.update(from_all_processes(self.trainer, list(self.learnt.items())))
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def plot(self, results: list[Result]) -> Bars:
        """The tokens with the highest and the lowest log-odds for the target."""
        order = self.lexicon.argsort(descending=True).tolist()
        return {
            self.reads_with.tokenizer.decode([token]): float(self.lexicon[token]) for token in order[:10] + order[-10:]
        }

    def held_out_loss(self, batch: Pairs) -> tuple[Tensor, int]:
        if self.fitting.loss == "dense":
            return self.dense_loss(batch, _phases(1)), len(batch.ids)
        # The weighted loss is zero for an editor that copies, so the measure is what its edits gain.
        torch.manual_seed(int(batch.numbers[0]))
        seen = self.weighted_loss(batch)[1]
        return -seen["changed_1"] * seen["gain_1"], len(batch.ids)

    def configure_optimizers(self) -> Any:
        rates = {self.keep: 10 * self.fitting.learning_rate} if self.keep else None
        return self.adamw(self.fitting.learning_rate, rates=rates, **ROBERTA_ADAM)  # type: ignore[arg-type]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["memo"] = torch.tensor([(*key, score) for key, score in self.memo.items()], dtype=torch.float64)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self._trainer is not None:  # a run that only starts from these weights has other pairs
            self.memo = {(int(pair), int(at)): score for pair, at, score in checkpoint["memo"].tolist()}


def _phases(first: int) -> Tensor:
    return (first + 3 * torch.arange(PHASES)) % STRIDE
