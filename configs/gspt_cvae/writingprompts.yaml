# Stories from writing prompts.
#
#   lit-ctg fit --config gspt_cvae/writingprompts --data.path PAIRS
model:
  class_path: lit_ctg.methods.gspt_cvae.module.GSPTCVAE
  init_args:
    backbone: distilbert/distilgpt2
    generation: {max_new_tokens: 512, temperature: 0.95, top_k: 100, top_p: 0.95}
data:
  class_path: lit_ctg.data.pairs.PairData
  init_args: {max_tokens: 1024, batch_size: 2, eval_prompts: 8, eval_texts: 32}
trainer:
  max_epochs: 3
  gradient_clip_val: 5

stages:
  - name: words
    shares: [backbone, network, prompted]
    model: {class_path: lit_ctg.methods.gspt_cvae.words.WordModel}
    data: {batch_size: 64, eval_texts: 512}
    trainer: {max_epochs: 20}
  - name: decoder
