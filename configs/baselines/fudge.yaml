# FUDGE: a small classifier of prefixes reweights the 200 likeliest tokens.
#
#   lit-ctg fit --config baselines/fudge --data.path LABELLED_TEXTS
model:
  class_path: lit_ctg.baselines.fudge.Fudge
  init_args:
    label: positive
    generation: {strength_unit: 10}
data:
  class_path: lit_ctg.data.labelled.LabelledTexts
  init_args: {max_tokens: 128, batch_size: 32, eval_prompts: 32}
trainer:
  max_epochs: 4
  gradient_clip_val: 1
