# The paper's procedure at the paper's sizes. Its loss weighs the KL far too heavily. For use, see gspt_cvae/arxiv.
#
#   lit-ctg fit --config gspt_cvae/arxiv-published --data.path PAIRS --trainer.devices 4
#
# Departure: token embeddings are not tuned.
model:
  class_path: lit_ctg.methods.gspt_cvae.module.GSPTCVAE
  init_args:
    backbone: openai-community/gpt2
    network: {size: 768, width: 768, threshold: 0.28, word_bias: false}
    fitting:
      loss: published
      free_nats: 0
      lowest_beta: 0.01
      cycle_steps: 101640
      frozen_steps: 10000
      encoder_learning_rate: 5.0e-5
      latent_learning_rate: 5.0e-5
      bridge_learning_rate: 5.0e-5
    tuning: {learning_rate: 5.0e-5, dropout: 0.1}
    generation: {max_new_tokens: 768, temperature: 0.95, top_k: 100, top_p: 0.95}
data:
  class_path: lit_ctg.data.pairs.PairData
  init_args: {batch_size: 1, max_tokens: 1024, eval_prompts: 8, eval_texts: 32}
trainer:
  max_epochs: -1
  max_steps: 203280
  gradient_clip_val: 5
