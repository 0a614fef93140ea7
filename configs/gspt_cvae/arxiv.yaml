# An abstract from a title, with a latent to sample, copy from an example, mix and plot.
#
#   lit-ctg fit --config gspt_cvae/arxiv --data.path PAIRS
#
# It needs the `gspt` extra. The columns are `prompt` and `text`, or a title and a text.
model:
  class_path: lit_ctg.methods.gspt_cvae.module.GSPTCVAE
  init_args:
    backbone: distilbert/distilgpt2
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
    model: {class_path: lit_ctg.methods.gspt_cvae.words.WordModel}
    data: {batch_size: 64, eval_texts: 512}
    trainer: {max_epochs: 3}
  - name: decoder
