# Control against perplexity, over how the editor is fitted and edits. All trials share their scorer and pairs.
#
#   lit-ctg sweep --config sweeps/scope --data.path DATA
config: scope/sentiment
fixed: {stages.editor.data.eval_prompts: 32}
search:
  stages.editor.model.fitting.learning_rate: [5.0e-5, 2.0e-4]
  stages.editor.model.generation.attraction: {low: 2.0, high: 10.0}
  stages.editor.model.generation.rounds: {low: 1, high: 6}
objectives: {val/training_scorer: maximize, val/perplexity: minimize}
trials: 20
