# An unconditional VAE of single sentences. A prompt is a sentence's opening, and may be empty.
#
#   lit-ctg fit --config gspt_cvae/yelp --data.path TEXTS
model:
  class_path: lit_ctg.methods.gspt_cvae.module.GSPTCVAE
  init_args:
    backbone: distilbert/distilgpt2
    prompted: false
    generation: {max_new_tokens: 32, temperature: 0.95, top_k: 100, top_p: 0.95}
data:
  class_path: lit_ctg.data.pairs.PairData
  init_args: {max_tokens: 64, batch_size: 64, eval_prompts: 8, eval_texts: 256}
trainer:
  max_epochs: 1
  gradient_clip_val: 5

stages:
  - name: words
    shares: [backbone, network, prompted]
    model: {class_path: lit_ctg.methods.gspt_cvae.words.WordModel}
    data: {batch_size: 256, eval_texts: 512}
    trainer: {max_epochs: 3}
  - name: decoder
