# Weighted decoding: strength times strength_unit is added to the logit of each listed word. No training.
#
#   lit-ctg generate --config baselines/weighted --prompt "The hotel was"
model:
  class_path: lit_ctg.baselines.untrained.WeightedDecoding
  init_args:
    words: [
      admire, amazing, appreciate, awesome, beautiful, beautifully, beloved, benefit, best, blessed, brilliant,
      celebrate, charming, cheerful, comfortable, confident, delicious, delight, delighted, delightful, elegant,
      encouraging, enjoy, enjoyable, enjoyed, enthusiastic, excellent, exceptional, excited, exciting, extraordinary,
      fabulous, fantastic, fascinating, favorite, finest, fortunate, friendly, fun, generous, glad, good, gorgeous,
      grateful, great, greatest, happily, happy, healthy, helpful, honored, hopeful, ideal, impressed, impressive,
      incredible, inspired, inspiring, joy, love, loved, lovely, loves, lucky, magnificent, marvelous, nice,
      optimistic, outstanding, perfect, perfectly, pleasant, pleased, pleasure, praise, proud, recommend, refreshing,
      reliable, remarkable, rewarding, satisfying, smile, spectacular, stunning, success, successful, superb, sweet,
      talented, terrific, thank, thankful, thrilled, thrive, valuable, vibrant, warm, welcome, wonderful,
    ]
    generation: {strength_unit: 4}
    evaluation: {label: positive}  # what it steers to, for `evaluate` and `tune`
