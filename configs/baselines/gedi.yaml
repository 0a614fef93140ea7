# GeDi: a class-conditional model guides the backbone. It trains as baselines/class-conditional does.
#
#   lit-ctg fit --config baselines/gedi --data.path LABELLED_TEXTS
model:
  class_path: lit_ctg.baselines.class_conditional.ClassConditional
  init_args:
    label: positive
    generation: {use: gedi, strength_unit: 30}
data:
  class_path: lit_ctg.data.labelled.LabelledTexts
  init_args: {max_tokens: 48, batch_size: 16, eval_texts: 128, eval_prompts: 32}
trainer:
  max_epochs: 1
