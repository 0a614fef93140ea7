# An editor that gives any model the voice and subject of your texts.
#
#   lit-ctg fit --config scope/domain --data.path TEXTS
#
# Where only some of the texts are the target, name their label: `--data.label_column domain --model.label camera`.
# The others then show what to move away from.
model:
  class_path: lit_ctg.methods.scope.module.ScoPE
  init_args:
    backbone: openai-community/gpt2
    editor: distilbert/distilroberta-base
    generation: {attraction: 2, margin: 4, tolerance: 2}  # a subject's words have far higher odds than a mood's
data:
  class_path: lit_ctg.methods.scope.data.ScopeData
  init_args: {batch_size: 16, eval_prompts: 8, opening_words: [24, 24]}
trainer:
  max_epochs: 1

stages:
  - name: scorer
    model:
      class_path: lit_ctg.methods.scope.scorer.ScopeScorer
      init_args: {editor: distilbert/distilroberta-base}
    data:
      class_path: lit_ctg.methods.scope.data.ScorerData
      init_args: {batch_size: 16, chunks: 1536}
  - name: pairs
    run: sample
    model:
      generation: {batch_size: 128}
    data: {pairs: 1792}
  - name: editor
    model:
      scorer: ${stages}/scorer/model
    data:
      stored: ["${stages}/pairs"]
