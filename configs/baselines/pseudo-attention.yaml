# Pseudo self-attention: an encoder's view of the prompt joins each layer's keys and values.
#
#   lit-ctg fit --config baselines/pseudo-attention --data.path PAIRS
model:
  class_path: lit_ctg.baselines.fine_tuned.PseudoAttention
  init_args:
    backbone: distilbert/distilgpt2
    generation: {max_new_tokens: 256, temperature: 0.95, top_k: 100, top_p: 0.95}
data:
  class_path: lit_ctg.data.pairs.PairData
  init_args: {batch_size: 4, eval_prompts: 8, eval_texts: 32}
trainer:
  max_epochs: 1
  gradient_clip_val: 5
