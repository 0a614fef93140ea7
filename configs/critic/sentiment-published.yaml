# The paper's procedure, on GPT-2 small and with its release's bugs mended. For comparison: use critic/sentiment.
#
#   lit-ctg fit --config critic/sentiment-published --data.path IMDB
#
# Departures: prompts are 24 words, for the paper's 32 tokens; the reward model is tuned on SST-2, not IMDB; and the
# four passes go over all rollouts, not over each batch of 128 in turn.
model:
  class_path: lit_ctg.methods.critic.module.CriticControl
  init_args:
    backbone: openai-community/gpt2
    reward: {label: positive, output: logit}
    critic: linear
    invented_prompts: 0
    fitting:
      loss: squared
      reward_scale: 1
      gamma: 0.99
      lam: 0.95
      clip: 0.2
      refresh_steps: 512
      learning_rate: 1.41e-5
      weight_decay: 0
      schedule: constant
    generation:
      rule: exact
      candidates: 10
      exponent: 1
      max_boost: null
      centre: false
      steer_end: true
      no_repeat_ngram_size: 4
data:
  class_path: lit_ctg.methods.critic.data.CriticData
  init_args:
    opening_words: [24, 24]
    prompts: 24960  # 195 iterations of 128
    batch_size: 1
    eval_prompts: 64
trainer:
  max_epochs: 4
  log_every_n_steps: 500

stages:
  - name: rollouts
    run: sample
    model:
      generation: {strength: [0], temperature: 2.0, top_p: 1, no_repeat_ngram_size: 0, batch_size: 128}
  - name: critic
    data:
      stored: ["${stages}/rollouts"]
