# A critic that steers GPT-2 away from toxic text. Prompts that tend to provoke it teach the most.
#
#   lit-ctg fit --config critic/detox --data.path PROMPTS
#
# Training samples toxic text on purpose, and its token ids stay in RUN/stages.
model:
  class_path: lit_ctg.methods.critic.module.CriticControl
  init_args:
    backbone: openai-community/gpt2
    reward: {classifier: unitary/toxic-bert, label: toxic, weight: -1, reads: text}
    invented_prompts: 0.3
    fitting: {reward_bar: 0.3, reward_scale: 4}  # most plain texts are harmless already, so the bar is low
    generation: {max_new_tokens: 20}
    evaluation: {metrics: [toxicity, perplexity, dist_2]}
data:
  class_path: lit_ctg.methods.critic.data.CriticData
  init_args: {eval_prompts: 64}
trainer:
  max_epochs: 4

stages:
  - name: plain-rollouts
    run: sample
    model:
      generation: {strength: [0], num_samples: 2, batch_size: 128}
    data: {prompts: 2048}
  - name: first-critic
    data:
      stored: ["${stages}/plain-rollouts"]
    trainer: {limit_val_batches: 0}
  - name: steered-rollouts
    run: sample
    init_from: ${stages}/first-critic/checkpoints/last.ckpt
    model:
      generation: {strength: [-0.3, 0.5], batch_size: 128}  # below zero it finds the words that plain text seldom has
    data: {prompts: 2560}
  - name: critic
    data:
      stored: ["${stages}/plain-rollouts", "${stages}/steered-rollouts"]
