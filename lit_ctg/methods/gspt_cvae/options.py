"""GSPT-CVAE's networks and loss."""

from typing import Literal

from pydantic import Field

from lit_ctg.options import Options


class LatentNetwork(Options):
    size: int = Field(32, ge=1, le=8192)
    """Of the latent. The paper's is the backbone's width."""
    width: int = Field(256, ge=1, le=8192)
    """Of the graph convolutions."""
    encoder: Literal["graph", "tokens", "transformer"] = "graph"
    """`tokens` is the graph encoder with no edges. `transformer` is the first half of the backbone, unmasked."""
    threshold: float | None = None
    """The mean cosine above which a window widens. By default it is calibrated on the training texts."""
    mean_width: float = Field(5, ge=2)
    """The mean width of a window that calibration aims at."""
    widest: int = Field(16, ge=2, le=60)
    """The most tokens in a window."""
    merge: Literal["attention", "last"] = "attention"
    """How a text's nodes become one vector."""
    slot: bool = True
    """Give the latent to every layer as a key and a value."""
    word_bias: bool = True
    """Not in the paper: let the latent favour words directly, through a gate on the decoder's state."""


class LatentTraining(Options):
    loss: Literal["elbo", "published"] = "elbo"
    """`published` adds the KL of a whole text to the mean loss of a token, and scores the prompt too."""
    free_nats: float = Field(8, ge=0)
    """A batch's mean KL costs nothing up to this."""
    lowest_beta: float = Field(1, ge=0, le=1)
    """The weight of the KL in each cycle's first half. At 1 there is no cycle."""
    cycle_steps: int | None = Field(None, ge=1)
    """By default, a quarter of the run."""
    frozen_steps: int = Field(0, ge=0)
    """The pretrained decoder does not move for so many steps."""
    encoder_learning_rate: float = Field(2e-5, gt=0)
    """This suits an encoder that the `words` stage has trained."""
    latent_learning_rate: float = Field(5e-4, gt=0)
    """For the prior's and the posterior's heads, and the words' vectors."""
    bridge_learning_rate: float = Field(2e-3, gt=0)
    """For the layers that carry the latent into the decoder."""
    importance_samples: int = Field(20, ge=1)
    """For the importance-weighted perplexity, in `test`."""
