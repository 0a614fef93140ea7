# Go on training an editor on an API model's own text. Give the label and the classifier that it was trained with.
#
#   lit-ctg fit --config scope/adapt --data.path TEXTS --init_from runs/scope-domain/checkpoints/last.ckpt \
#     --model.scorer runs/scope-domain/stages/scorer/model \
#     --model.generation.api_url http://localhost:8000/v1 --model.generation.api_model NAME
model:
  class_path: lit_ctg.methods.scope.module.ScoPE
  init_args:
    editor: distilbert/distilroberta-base
    fitting: {learning_rate: 3.0e-5}
    generation: {budget_requests: 2000}
data:
  class_path: lit_ctg.methods.scope.data.ScopeData
  init_args: {unprompted: 0, batch_size: 16, eval_prompts: 8, opening_words: [24, 24]}
trainer:
  max_epochs: 1

stages:
  - name: pairs
    run: sample
    data: {pairs: 1024}
  - name: editor
    data:
      stored: ["${stages}/pairs"]
