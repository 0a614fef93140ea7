# A copy of the backbone, tuned with a class code before each text, writes by itself.
#
#   lit-ctg fit --config baselines/class-conditional --data.path LABELLED_TEXTS
model:
  class_path: lit_ctg.baselines.class_conditional.ClassConditional
  init_args:
    label: positive
    generation: {use: direct}
data:
  class_path: lit_ctg.data.labelled.LabelledTexts
  init_args: {max_tokens: 48, batch_size: 16, eval_texts: 128, eval_prompts: 32}
trainer:
  max_epochs: 1
