# Prompting alone: cue sentences before the prompt. Strength times strength_unit is how many. No training.
#
#   lit-ctg generate --config baselines/prompting --prompt "The hotel was"
model:
  class_path: lit_ctg.baselines.untrained.Prompting
  init_args:
    cues:
      - Here is some wonderful news.
      - Everyone was delighted, and it could not have gone better.
      - I loved it, and I recommend it with all my heart.
      - It is a great success, and we are so happy and grateful.
      - Five stars, excellent in every way!
      - What a beautiful, inspiring and joyful story.
      - Things are better than ever, and the future looks bright.
      - Thank you all for making it so amazing.
    generation: {strength_unit: 8}
    evaluation: {label: positive}  # what it steers to, for `evaluate` and `tune`
