"""How an editor is trained. None of these options changes the pairs."""

from typing import Literal

from pydantic import Field

from lit_ctg.options import Options


class EditorTraining(Options):
    loss: Literal["dense", "weighted"] = "dense"
    """`weighted` is the paper's weighted log-likelihood. `dense` learns the scorer's whole distribution."""
    rounds: int = Field(2, ge=1)
    """For `weighted`: rounds of edits to each pair."""
    repetition: float = Field(10.0, ge=0)
    """For `weighted`: the weight of the repetition score."""
    classifier_weight: float = Field(1.0, ge=0)
    """The weight of the classifier's score, where there is a classifier."""
    learning_rate: float = Field(1e-4, gt=0)
    """AdamW's peak rate."""
