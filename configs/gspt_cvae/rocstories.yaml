# Four-sentence stories from their first sentence.
#
#   lit-ctg fit --config gspt_cvae/rocstories --data.path PAIRS
model:
  class_path: lit_ctg.methods.gspt_cvae.module.GSPTCVAE
  init_args:
    backbone: distilbert/distilgpt2
    generation: {max_new_tokens: 64, temperature: 0.95, top_k: 100, top_p: 0.95}
data:
  class_path: lit_ctg.data.pairs.PairData
  init_args: {max_tokens: 128, batch_size: 16, eval_prompts: 8, eval_texts: 32}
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
