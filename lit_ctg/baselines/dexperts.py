"""DExperts (Liu et al., ACL 2021)."""

from torch import Tensor

from lit_ctg.baselines.generators.dexperts import ExpertsGenerator
from lit_ctg.baselines.supervised import Supervised
from lit_ctg.data.labelled import Labelled


class DExperts(ExpertsGenerator, Supervised):
    """Logits z + power·(z_expert - z_anti), within the backbone's own nucleus."""

    def loss(self, batch: Labelled) -> Tensor:
        total = []
        for model, is_its in ((self.expert, batch.is_wanted), (self.anti_expert, ~batch.is_wanted)):
            # DDP needs a gradient for every weight, so an expert with no text here reads one and discounts it.
            rows = is_its.nonzero()[:, 0].tolist() or [0]
            nats = self.text_nats(model, [[self.backbone.start_id]] * len(rows), batch.ids[rows], batch.is_real[rows])
            total.append(nats * is_its.any())
        return (total[0] + total[1]) / batch.is_real.sum()
