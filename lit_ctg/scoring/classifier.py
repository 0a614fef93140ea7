"""Any Hugging Face text classifier, as a reward or a judge."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from lit_ctg.errors import UserError
from lit_ctg.generation.prompts import Result
from lit_ctg.models.hardware import inference
from lit_ctg.models.pretrained import Pretrained, by_length

STARS = {"positive": "4 stars, 5 stars vs 1 star, 2 stars", "negative": "1 star, 2 stars vs 4 stars, 5 stars"}
ENTAILED = "entailment vs contradiction"
BATCH_TOKENS = 2048


class Rendered(str):
    """A conversation in a chat template, which has written its special tokens already."""


class Classifier(Pretrained):
    auto_class = transformers.AutoModelForSequenceClassification

    def read(self, result: Result, view: str) -> str:
        """A result's `text`, or its `whole`. A chat reward model reads a whole conversation in its own template."""
        turns = result.conversation if view == "whole" and self.tokenizer.chat_template else None
        return Rendered(self.render(turns, {}, is_open=False)) if turns else getattr(result, view)

    def logits(self, texts: Sequence[str], hypotheses: Sequence[str] | None = None) -> Tensor:
        """[N, labels]. A text beyond the context is read in consecutive windows, averaged by their lengths."""
        if not texts:
            return torch.empty(0, self.config.num_labels)
        is_rendered = torch.tensor([isinstance(text, Rendered) for text in texts])
        if is_rendered.any() != is_rendered.all():
            order = is_rendered.argsort(stable=True)
            kinds = order.tensor_split([int((~is_rendered).sum())])
            return torch.cat([self.logits([texts[at] for at in kind]) for kind in kinds])[order.argsort()]
        windows = self.tokenizer(
            list(texts),
            None if hypotheses is None else list(hypotheses),
            add_special_tokens=not is_rendered.any(),
            truncation="only_first",
            max_length=self.window,
            return_overflowing_tokens=True,
        )
        lengths = [len(ids) for ids in windows["input_ids"]]
        logits = torch.empty(len(lengths), self.config.num_labels, dtype=torch.float64)
        # A decoder finds each row's last token by its config's padding id, and XLNet takes the last column.
        knows_padding = getattr(self.config.get_text_config(), "pad_token_id", None) == self.pad_id
        max_rows = BATCH_TOKENS if knows_padding and getattr(self.config, "summary_type", "") != "last" else 1
        for batch in by_length(lengths, max_rows, BATCH_TOKENS):
            with inference():
                logits[batch] = self.model(**self._inputs(windows, batch)).logits.cpu().double()
        owners, weights = torch.tensor(windows["overflow_to_sample_mapping"]), logits.new_tensor(lengths)
        totals = logits.new_zeros(len(texts), logits.shape[1]).index_add_(0, owners, logits * weights[:, None])
        return (totals / owners.bincount(weights)[:, None]).float()

    def _inputs(self, windows: Any, batch: list[int]) -> dict[str, Tensor]:
        ids, is_real = self.pad([windows["input_ids"][index] or [self.tokenizer.eos_token_id] for index in batch])
        inputs = {"input_ids": ids, "attention_mask": is_real}
        if "token_type_ids" in windows:
            inputs["token_type_ids"] = self.pad([windows["token_type_ids"][index] for index in batch])[0] * is_real
        return inputs

    def sides(self, label: str) -> tuple[list[int], list[int]]:
        """The classes for and against a label such as `positive` or `joy, love vs anger`."""
        ids = {name.casefold(): index for index, name in self.config.id2label.items()}
        if label.casefold() not in ids and "5 stars" in ids:
            label = STARS.get(label.casefold(), label)
        wanted, _, against = label.casefold().partition(" vs ")

        def classes(names: str) -> list[int]:
            found = [ids.get(name.strip()) for name in ([names] if names in ids else names.split(","))]
            if None in found:
                labels = ", ".join(self.config.id2label.values())
                raise UserError(f"{self.name} has no label {names}. Its labels are: {labels}.")
            return [index for index in found if index is not None]

        chosen = classes(wanted)
        if against or self.config.problem_type == "multi_label_classification":
            return chosen, classes(against) if against else []
        return chosen, [index for index in ids.values() if index not in chosen]

    def log_odds(self, texts: Sequence[str], label: str, hypotheses: Sequence[str] | None = None) -> Tensor:
        """[N], above zero where the label is likelier than not."""
        wanted, against = self.sides(label)
        logits = self.logits(texts, hypotheses)
        return logits[:, wanted].logsumexp(dim=1) - (logits[:, against].logsumexp(dim=1) if against else 0)

    def scores(self, texts: Sequence[str], label: str, output: str) -> Tensor:
        """[N]: the label's `log_odds`, or its raw `logit`."""
        if output == "logit":
            return self.logits(texts)[:, self.sides(label)[0]].logsumexp(dim=1)
        return self.log_odds(texts, label)
