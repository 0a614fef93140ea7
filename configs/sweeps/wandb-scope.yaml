# For W&B's own sweeps. Each trial trains every stage, in a folder of its own.
#
#   wandb sweep configs/sweeps/wandb-scope.yaml
#   LIT_CTG_DATA=DATA wandb agent SWEEP_ID
program: lit-ctg
method: bayes
metric: {name: val/training_scorer, goal: maximize}
parameters:
  stages.editor.model.generation.attraction: {min: 2.0, max: 10.0}
command: ["${env}", "${program}", fit, --config, scope/sentiment, --data.path, "${envvar:LIT_CTG_DATA}", "${args}"]
