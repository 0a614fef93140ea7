# For W&B's own sweeps. Each trial trains every stage, in a folder of its own.
#
#   wandb sweep configs/sweeps/wandb-critic.yaml
#   LIT_CTG_DATA=DATA wandb agent SWEEP_ID
program: lit-ctg
method: bayes
metric: {name: val/loss, goal: minimize}
parameters:
  stages.critic.model.fitting.learning_rate: {distribution: log_uniform_values, min: 3.0e-4, max: 3.0e-3}
  stages.critic.model.fitting.lam: {min: 0.5, max: 0.95}
command: ["${env}", "${program}", fit, --config, critic/sentiment, --data.path, "${envvar:LIT_CTG_DATA}", "${args}"]
