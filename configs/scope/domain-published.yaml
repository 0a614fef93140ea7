# The paper's procedure at the paper's sizes, which took its authors 30 hours on four GPUs. For use, see scope/domain.
#
#   lit-ctg fit --config scope/domain-published --data.path TEXTS --trainer.devices 4
#
# Departures: prefixes are random windows, not consecutive ones; token embeddings are not tuned; the backbone is
# sampled with top-k 50, as in the authors' release.
model:
  class_path: lit_ctg.methods.scope.module.ScoPE
  init_args:
    backbone: openai-community/gpt2-xl
    editor: FacebookAI/roberta-base
    fitting: {loss: weighted, rounds: 2, repetition: 10, learning_rate: 1.0e-5}
    generation: {edits: sample, rounds: 5, editor_context: 512, top_p: 1}
data:
  class_path: lit_ctg.methods.scope.data.ScopeData
  init_args:
    batch_size: 20
    pairs: 2200000  # the 178 million tokens of the paper's corpus
    unprompted: 0
    prefix_tokens: [32, 128]
    eval_prompts: 16
    opening_words: [24, 24]
trainer:
  max_epochs: 10
  accumulate_grad_batches: 8

stages:
  - name: scorer
    model:
      class_path: lit_ctg.methods.scope.scorer.ScopeScorer
      init_args: {editor: FacebookAI/roberta-base}
    data:
      class_path: lit_ctg.methods.scope.data.ScorerData
      init_args: {batch_size: 8, chunk_tokens: 510}
  - name: pairs
    run: sample
    model:
      generation: {top_k: 50}
  - name: editor
    model:
      scorer: ${stages}/scorer/model
    data:
      stored: ["${stages}/pairs"]
