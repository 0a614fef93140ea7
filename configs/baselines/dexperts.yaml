# DExperts: two copies of the backbone, tuned on each class, pull its logits apart.
#
#   lit-ctg fit --config baselines/dexperts --data.path LABELLED_TEXTS
model:
  class_path: lit_ctg.baselines.dexperts.DExperts
  init_args:
    label: positive
    generation: {strength_unit: 3.2}
data:
  class_path: lit_ctg.data.labelled.LabelledTexts
  init_args: {max_tokens: 48, batch_size: 32, eval_texts: 128, eval_prompts: 32}
trainer:
  max_epochs: 1
