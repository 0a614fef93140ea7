"""An architecture that the tests do not cover is checked against stock `generate`, once for each kind of model."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

import torch
import transformers
from torch import Tensor

from lit_ctg.errors import UserError
from lit_ctg.files import cache_entry, digest, digest_files, write_text
from lit_ctg.generation.rows import Prompt, Row
from lit_ctg.generation.settings import Settings
from lit_ctg.models.hardware import inference, widened

if TYPE_CHECKING:
    from lit_ctg.generation.backbone import LocalBackbone

# A recurrent model takes the padding's mask with its prompts alone. Some models take no padding at all.
Batching = Literal["padded", "recurrent", "alone"]
KNOWN = ("gpt2", "llama", "t5")
TEXT, LENGTHS, STEPS = "The old hotel by the sea was closed for the winter, so we drove on.", (11, 4), 5


def batching_of(backbone: LocalBackbone) -> Batching:
    """The fastest way to run this model that gives stock's scores."""
    if backbone.config.model_type in KNOWN:
        return "padded"
    code = digest_files(sorted(Path(__file__).parent.glob("*.py")))
    key = digest(backbone.config.to_json_string(), backbone.placement, transformers.__version__, code)
    with cache_entry(f"{key}.batching") as path:
        if not path.exists():
            with inference():
                write_text(path, _probe(backbone))
        return path.read_text()  # type: ignore[return-value]


def _probe(backbone: LocalBackbone) -> Batching:
    ids = backbone.tokenizer.encode(TEXT)
    rows = [Row(Prompt(size, ""), ids[:size], Settings(max_new_tokens=STEPS)) for size in LENGTHS]
    tokens, expected = map(torch.cat, zip(*(_stock(backbone, row.prompt_ids) for row in rows), strict=True))
    for batching in get_args(Batching):
        # Two batches take turns, as in a server, which shows up any state that the model keeps for itself.
        groups = [[0], [1]] if batching == "alone" else [[0, 1], [1]]
        with suppress(RuntimeError, TypeError, ValueError, IndexError, AttributeError):
            steppers = [(backbone.stepper(batching), group) for group in groups]
            found = [torch.cat([stepper.start([rows[at] for at in group]) for stepper, group in steppers])]
            for step in range(STEPS - 1):
                found.append(torch.cat([stepper.step(tokens[group, step]) for stepper, group in steppers]))
            ours, theirs = torch.stack(found, dim=1), expected[[at for group in groups for at in group]]
            # The median step, since in few bits a near tie may send one token to another expert.
            errors = ((ours - theirs).std(dim=2) / theirs.std(dim=2)).median(dim=1).values
            if errors.max() < (0.1 if backbone.placement.is_coarse else 1e-3):
                return batching
    raise UserError(
        f"{backbone.name} is a {backbone.config.model_type}, which lit_ctg cannot run as transformers does. "
        "Name a model of another kind."
    )


def _stock(backbone: LocalBackbone, prompt: list[int]) -> tuple[Tensor, Tensor]:
    """Greedy tokens [1, T], and the raw logits [1, T, V] before each."""
    ids = torch.tensor([prompt], device=backbone.model.device)
    output = backbone.model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        num_beams=1,
        min_new_tokens=STEPS,
        max_new_tokens=STEPS,
        output_logits=True,
        return_dict_in_generate=True,
        disable_compile=True,
    )
    return output.sequences[:, -STEPS:], widened(torch.stack(output.logits, dim=1))
