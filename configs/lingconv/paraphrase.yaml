# A paraphraser that meets 40 linguistic targets, from pairs of sentences that mean the same.
#
#   lit-ctg fit --config lingconv/paraphrase --data.path PAIRS
#
# It needs the `lingconv` extra and spaCy's English model. The columns are `source` and `target`.
model:
  class_path: lit_ctg.methods.lingconv.module.LingConv
  init_args:
    backbone: google/flan-t5-small
    tuning: {learning_rate: 5.0e-4, weight_decay: 0.01}
data:
  class_path: lit_ctg.methods.lingconv.data.ParaphraseData
  init_args: {batch_size: 32, eval_prompts: 32, eval_texts: 256}
trainer:
  max_epochs: 1
  gradient_clip_val: 10

stages:
  - name: discriminator
    shares: [backbone, extraction, checker_layers]
    model: {class_path: lit_ctg.methods.lingconv.checkers.DiscriminatorTraining}
    data: {examples: 24000}
  - name: semantic
    shares: [backbone, extraction, checker_layers]
    model: {class_path: lit_ctg.methods.lingconv.checkers.SemanticTraining}
    data: {examples: 6000, batch_size: 16}
  - name: generator
    data: {examples: 35200}
