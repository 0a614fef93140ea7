# PPLM: gradients of a linear classifier move the backbone's cache at every token. Slow by nature.
#
#   lit-ctg fit --config baselines/pplm --data.path LABELLED_TEXTS
model:
  class_path: lit_ctg.baselines.pplm.PPLM
  init_args:
    label: positive
    generation: {strength_unit: 0.03, batch_size: 32}
data:
  class_path: lit_ctg.data.labelled.LabelledTexts
  init_args: {max_tokens: 48, batch_size: 16, eval_prompts: 2}
trainer:
  max_epochs: 1
  gradient_clip_val: 1
