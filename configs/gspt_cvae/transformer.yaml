# The Transformer-encoder CVAE of Fang et al. (2021), with our loss.
#
#   lit-ctg fit --config gspt_cvae/transformer --data.path PAIRS
model:
  class_path: lit_ctg.methods.gspt_cvae.module.GSPTCVAE
  init_args:
    backbone: distilbert/distilgpt2
    network: {encoder: transformer}
    generation: {temperature: 0.95, top_k: 100, top_p: 0.95}
data:
  class_path: lit_ctg.data.pairs.PairData
  init_args: {batch_size: 4, eval_prompts: 8, eval_texts: 32}
trainer:
  max_epochs: 1
  gradient_clip_val: 5

stages:
  - name: words
    shares: [backbone, network, prompted]
    model: {class_path: lit_ctg.methods.gspt_cvae.words.WordModel, learning_rate: 3.0e-4}
    data: {batch_size: 16, eval_texts: 512}
    trainer: {max_epochs: 3}
  - name: decoder
