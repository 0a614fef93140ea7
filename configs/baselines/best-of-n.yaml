# Write n texts and keep the one that the reward scores highest. Strength times strength_unit is n. No training.
#
#   lit-ctg generate --config baselines/best-of-n --prompt "The hotel was"
model:
  class_path: lit_ctg.baselines.untrained.BestOfN
  init_args:
    reward: {label: positive}
    generation: {strength_unit: 16}
