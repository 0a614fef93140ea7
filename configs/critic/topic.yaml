# One critic for any topic, chosen by --control. It needs no data of yours, but --data.path can give it your prompts.
#
#   lit-ctg fit --config critic/topic
#   lit-ctg generate --ckpt_path runs/critic-topic/checkpoints/last.ckpt --control space --prompt "In summary"
model:
  class_path: lit_ctg.methods.critic.module.CriticControl
  init_args:
    backbone: openai-community/gpt2
    reward: {description: "This example is about {control}.", reads: text}
    topics: [computers, legal, military, politics, religion, science, space]
    invented_prompts: 0.9
    generation: {max_new_tokens: 28, candidates: 4000}
    evaluation: {metrics: [topic, perplexity, dist_2]}
data:
  class_path: lit_ctg.methods.critic.data.CriticData
  init_args:
    path: shipped:quickstart-prompts.jsonl
    eval_prompts: 28
trainer:
  max_epochs: 4

stages:
  - name: coded-rollouts
    run: sample
    model:
      generation: {candidates: 0, num_samples: 2, batch_size: 128}  # the code, and no critic
    data: {prompts: 1024}
  - name: first-critic
    model:
      fitting: {reward_bar: 0.75, reward_scale: 4}  # few unsteered rollouts pass a high bar
    data:
      stored: ["${stages}/coded-rollouts"]
    trainer: {limit_val_batches: 0}
  - name: steered-rollouts
    run: sample
    init_from: ${stages}/first-critic/checkpoints/last.ckpt
    model:
      generation: {strength: [0.3, 0.8], top_p: 0.97, batch_size: 128}
    data: {prompts: 1024}
  - name: critic
    model:
      generation: {max_new_tokens: 80, strength_unit: 1.5, repeat_decay: 0.5}
    data:
      stored: ["${stages}/coded-rollouts", "${stages}/steered-rollouts"]
