"""A class-conditional language model, which writes by itself or guides the backbone as GeDi (Krause et al., 2021)."""

from torch import Tensor

from lit_ctg.baselines.generators.class_conditional import CodedGenerator
from lit_ctg.baselines.supervised import Supervised
from lit_ctg.data.labelled import Labelled


class ClassConditional(CodedGenerator, Supervised):
    """A model fine-tuned with a class code before each text. Used directly it has no strength, only on and off."""

    def loss(self, batch: Labelled) -> Tensor:
        codes = [self.codes[not is_wanted] for is_wanted in batch.is_wanted.tolist()]
        return self.text_nats(self.model, codes, batch.ids, batch.is_real) / batch.is_real.sum()
