# An editor that makes any model's text positive, from reviews that are labelled positive or negative.
#
#   lit-ctg fit --config scope/sentiment --data.path REVIEWS
#
# Add `--model.label negative` for the other class.
model:
  class_path: lit_ctg.methods.scope.module.ScoPE
  init_args:
    backbone: openai-community/gpt2
    editor: distilbert/distilroberta-base
    label: positive
    classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    generation: {drafts: 2}
    evaluation: {metrics: [training_scorer, perplexity, dist_2]}
data:
  class_path: lit_ctg.methods.scope.data.ScopeData
  init_args: {batch_size: 16, eval_prompts: 8, opening_words: [24, 24]}
trainer:
  max_epochs: 1

stages:
  - name: scorer
    model:
      class_path: lit_ctg.methods.scope.scorer.ScopeScorer
      init_args: {editor: distilbert/distilroberta-base, label: positive}
    data:
      class_path: lit_ctg.methods.scope.data.ScorerData
      init_args: {batch_size: 16, chunks: 2048}
  - name: pairs
    run: sample
    model:
      generation: {batch_size: 128}
    data: {pairs: 3072}
  - name: editor
    model:
      scorer: ${stages}/scorer/model
    data:
      stored: ["${stages}/pairs"]
