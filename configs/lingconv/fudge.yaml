# Three baselines: FUDGE on the attributes; at --strength 0, T5 with no control; and with
# --strength 0 --quality_control select, the best of n.
#
#   lit-ctg fit --config lingconv/fudge --data.path PAIRS
model:
  class_path: lit_ctg.methods.lingconv.fudge.AttributeFudge
  init_args:
    backbone: google/flan-t5-small
    generation: {quality_control: none, same_meaning: 0, strength_unit: 3}
    tuning: {learning_rate: 5.0e-4, weight_decay: 0.01}
data:
  class_path: lit_ctg.methods.lingconv.data.ParaphraseData
  init_args: {batch_size: 32, eval_prompts: 32, eval_texts: 256, examples: 35200}
trainer:
  max_epochs: 1
  gradient_clip_val: 10
