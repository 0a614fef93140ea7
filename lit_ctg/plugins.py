"""The table of methods, and the user's own code.

A command line, a config or an installed package may name that code. A checkpoint or an output file may not.
"""

import sys
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from lit_ctg.errors import UserError, first_line

# Each method's options for `generate`, under their heading.
SETTINGS = {
    "CriticControl": "lit_ctg.methods.critic.settings.CriticSettings",
    "ScoPE": "lit_ctg.methods.scope.settings.ScopeSettings",
    "GSPT-CVAE": "lit_ctg.methods.gspt_cvae.settings.LatentSettings",
    "LingConv": "lit_ctg.methods.lingconv.settings.ParaphraseSettings",
    "The class-conditional baseline": "lit_ctg.baselines.settings.ClassConditionalSettings",
}
# The methods' own commands, each with its module and summary.
COMMANDS = {
    "graph": ("gspt_cvae", "Draw a text's graph or, for a file, degree against threshold."),
    "latents": ("gspt_cvae", "Export texts' latents under a GSPT-CVAE, and plot them by label."),
    "attributes": ("lingconv", "Measure the 40 linguistic attributes of texts."),
    "rewrite": ("lingconv", "Paraphrase a text file with LingConv, sentence by sentence, and keep its layout."),
    "scorecard": ("lingconv", "Compare paraphrases as LingConv's paper does, beside copying the source."),
}
# The LightningModule that a checkpoint names, and the part of it that generates.
GENERATORS = {
    f"lit_ctg.{module}": f"lit_ctg.{generator}"
    for module, generator in {
        "methods.critic.module.CriticControl": "methods.critic.generator.Critic",
        "methods.critic.ppo.module.PPO": "methods.critic.ppo.generator.TunedPolicy",
        "methods.scope.module.ScoPE": "methods.scope.generator.BlockEditor",
        "methods.gspt_cvae.module.GSPTCVAE": "methods.gspt_cvae.generator.LatentGenerator",
        "methods.lingconv.module.LingConv": "methods.lingconv.generator.Paraphraser",
        "methods.lingconv.fudge.AttributeFudge": "methods.lingconv.reweighting.ReweightedParaphraser",
        "baselines.class_conditional.ClassConditional": "baselines.generators.class_conditional.CodedGenerator",
        "baselines.dexperts.DExperts": "baselines.generators.dexperts.ExpertsGenerator",
        "baselines.fine_tuned.FineTuned": "baselines.generators.fine_tuned.TunedGenerator",
        "baselines.fine_tuned.PseudoAttention": "baselines.generators.fine_tuned.SlotGenerator",
        "baselines.fudge.Fudge": "baselines.generators.fudge.FudgeGenerator",
        "baselines.pplm.PPLM": "baselines.generators.pplm.PerturbingGenerator",
    }.items()
}
STORED = {"stored": True}  # the validation context of options that were read from a checkpoint or an output file
named: set[str] = set()  # the modules given to --plugin, or installed as plugins


def import_own(name: str) -> Any:
    """A module or something in one, also from the working folder, as under `python -m`."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot import {name}: {first_line(error)}. Check the name, or install it first.") from None


@cache
def import_installed() -> None:
    """A package that the user has installed adds its methods by an entry point."""
    for entry in entry_points(group="lit_ctg.plugins"):
        import_own(entry.value)
        named.add(entry.module)
