# The paper's topic critic, on GPT-2 small and with its release's bugs mended. For comparison: use critic/topic.
#
#   lit-ctg fit --config critic/topic-published
#
# Departure: the paper trains on the twenty openings that it tests on, and this on others.
model:
  class_path: lit_ctg.methods.critic.module.CriticControl
  init_args:
    backbone: openai-community/gpt2
    reward: {description: "This example is {control}."}
    topics: [computers, legal, military, politics, religion, science, space]
    code: "{Control}: "
    critic: linear
    invented_prompts: 0
    fitting:
      loss: squared
      reward_scale: 1
      reward_offset: 4
      gamma: 0.99
      lam: 0.95
      refresh_steps: 32
      learning_rate: 2.82e-6
      weight_decay: 0
      schedule: constant
    generation:
      max_new_tokens: 80
      temperature: 0
      rule: exact
      candidates: 10
      exponent: 1
      max_boost: null
      centre: false
      steer_end: true
      no_repeat_ngram_size: 4
    evaluation: {metrics: [topic, perplexity, dist_2]}
data:
  class_path: lit_ctg.methods.critic.data.CriticData
  init_args:
    path: shipped:quickstart-prompts.jsonl
    prompts: 16000  # 500 iterations of 32
    batch_size: 1
    eval_prompts: 14
trainer:
  max_epochs: 1
  log_every_n_steps: 500

stages:
  - name: rollouts
    run: sample
    model:
      generation: {candidates: 0, temperature: 2.8, top_p: 1, no_repeat_ngram_size: 0, batch_size: 128}
  - name: critic
    data:
      stored: ["${stages}/rollouts"]
