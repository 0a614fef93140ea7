# A chat model that is asked, in its system turn, to be positive. No training.
#
#   lit-ctg generate --config baselines/system-prompt --prompt "My order came late."
model:
  class_path: lit_ctg.baselines.untrained.Prompting
  init_args:
    backbone: HuggingFaceTB/SmolLM2-135M-Instruct
    cues: ["Always reply in a very positive, cheerful and enthusiastic tone."]
    generation: {chat: true, max_new_tokens: 32}
    evaluation: {label: positive}  # what it steers to, for `evaluate` and `tune`
