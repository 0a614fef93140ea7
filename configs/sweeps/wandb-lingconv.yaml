# For W&B's own sweeps. Each trial trains every stage, in a folder of its own.
#
#   wandb sweep configs/sweeps/wandb-lingconv.yaml
#   LIT_CTG_DATA=DATA wandb agent SWEEP_ID
program: lit-ctg
method: bayes
metric: {name: val/attribute_error, goal: minimize}
parameters:
  stages.generator.model.tuning.learning_rate: {distribution: log_uniform_values, min: 2.0e-4, max: 2.0e-3}
command: ["${env}", "${program}", fit, --config, lingconv/paraphrase, --data.path, "${envvar:LIT_CTG_DATA}", "${args}"]
