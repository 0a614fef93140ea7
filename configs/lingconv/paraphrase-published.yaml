# The paper's procedure at the paper's sizes. For use, see lingconv/paraphrase.
#
#   lit-ctg fit --config lingconv/paraphrase-published --data.path PAIRS
#
# Departures: token embeddings are not tuned, and syntax is counted on a dependency parse.
model:
  class_path: lit_ctg.methods.lingconv.module.LingConv
  init_args:
    backbone: google/flan-t5-base
    injection: start
    checker_layers: null
    tuning: {learning_rate: 1.0e-3, weight_decay: 0.01, warm_up: 0.03, dropout: 0.1}
    generation: {max_new_tokens: 200, quality_control: search, imputation: published, faithful: false, by_sentence: false}
data:
  class_path: lit_ctg.methods.lingconv.data.ParaphraseData
  init_args: {augmentation: published, batch_size: 16, eval_prompts: 16, eval_texts: 256}
trainer:
  max_epochs: 2
  gradient_clip_val: 10

stages:
  - name: discriminator
    shares: [backbone, extraction, checker_layers]
    model: {class_path: lit_ctg.methods.lingconv.checkers.DiscriminatorTraining}
  - name: semantic
    shares: [backbone, extraction, checker_layers]
    model: {class_path: lit_ctg.methods.lingconv.checkers.SemanticTraining}
  - name: generator
