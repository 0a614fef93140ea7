"""A W&B workspace for a module, from the keys that it says it logs."""

from typing import Any

from lit_ctg.errors import UserError, first_line, require
from lit_ctg.training.controller import Controller
from lit_ctg.training.plan import drafted
from lit_ctg.training.stage import Stage


def workspace(module: Controller, entity: str, project: str) -> Any:
    spaces, panels = (require(f"wandb_workspaces.{name}", "dashboards") for name in ("workspaces", "reports.v2"))
    training, validation = ([key for key in module.watched if key.startswith(side)] for side in ("train/", "val/"))
    curves = {
        "Training": [*training, "train/examples_per_second"],
        "Control, fluency and diversity": [*(f"val/{name}" for name in module.make_metrics()), "val/loss", *validation],
    }
    sections = {
        name: [panels.LinePlot(title=key, x="trainer/global_step", y=[key]) for key in keys]
        for name, keys in curves.items()
    }
    sections["Texts"] = [panels.WeavePanelSummaryTable(table_name="samples")]
    if module.plot_name:
        sections["Texts"].append(
            panels.CustomChart(
                query={"summaryTable": {"tableKey": f"{module.plot_name}_table"}},
                chart_name="wandb/bar/v0",
                chart_fields={"label": "label", "value": "value"},
                chart_strings={"title": module.plot_name},
            )
        )
    return spaces.Workspace(
        entity=entity,
        project=project,
        name=type(module).__name__,
        sections=[spaces.Section(name=name, panels=shown, is_open=True) for name, shown in sections.items()],
    )


def save(stages: list[Stage]) -> str:
    """To W&B's server, for the recipe's last stage. Returns its address."""
    with drafted(stages) as drafts:
        stages[-1].stages_folder = drafts
        module, tracking = stages[-1].module, stages[-1].built.tracking
        if not (tracking.entity and isinstance(module, Controller)):
            raise UserError("A dashboard needs a config that generates text, and --tracking.entity YOUR_TEAM.")
        built = workspace(module, tracking.entity, tracking.project)
    try:
        return built.save().url
    except require("wandb", "dashboards").Error as error:
        raise UserError(f"W&B: {first_line(error)} Run `wandb login` first.") from None
