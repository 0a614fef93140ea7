# Mix&Match: a finished text is revised token by token. Strength times strength_unit weighs the classifier.
# No training, but its time grows with the cube of the length.
#
#   lit-ctg generate --config baselines/mix-match --prompt "The hotel was"
model:
  class_path: lit_ctg.baselines.mix_match.MixMatch
  init_args:
    generation: {max_new_tokens: 12, strength_unit: 40}
