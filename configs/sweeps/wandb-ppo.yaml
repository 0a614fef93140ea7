# For W&B's own sweeps. Each trial trains every stage, in a folder of its own.
#
#   wandb sweep configs/sweeps/wandb-ppo.yaml
#   LIT_CTG_DATA=DATA wandb agent SWEEP_ID
program: lit-ctg
method: bayes
metric: {name: val/loss, goal: minimize}
parameters:
  model.fitting.learning_rate: {distribution: log_uniform_values, min: 1.0e-4, max: 1.0e-3}
command: ["${env}", "${program}", fit, --config, critic/ppo, --data.path, "${envvar:LIT_CTG_DATA}", "${args}"]
