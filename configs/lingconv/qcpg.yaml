# A baseline: control prefixes as in QCPG, with a token for each attribute's bin.
#
#   lit-ctg fit --config lingconv/qcpg --data.path PAIRS
model:
  class_path: lit_ctg.methods.lingconv.module.LingConv
  init_args:
    backbone: google/flan-t5-small
    injection: prefix
    generation: {quality_control: none, same_meaning: 0}
    tuning: {learning_rate: 5.0e-4, weight_decay: 0.01}
data:
  class_path: lit_ctg.methods.lingconv.data.ParaphraseData
  init_args: {batch_size: 32, eval_prompts: 32, eval_texts: 256, examples: 35200}
trainer:
  max_epochs: 1
  gradient_clip_val: 10
