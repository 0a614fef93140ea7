# Steer GPT-2 to positive text, in 5 to 17 minutes on two cores. It needs no data of yours.
#
#   lit-ctg fit --config quickstart
model:
  class_path: lit_ctg.methods.critic.module.CriticControl
  init_args:
    backbone: openai-community/gpt2
    reward:
      classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english
      label: positive
data:
  class_path: lit_ctg.methods.critic.data.CriticData
  init_args:
    path: shipped:quickstart-prompts.jsonl
    eval_prompts: 16
trainer:
  max_epochs: 4

stages:
  - name: plain-rollouts
    run: sample
    model:
      generation: {strength: [0], num_samples: 2, batch_size: 128}
    data: {prompts: 2560}
  - name: first-critic
    model:
      fitting: {reward_bar: 0.75, reward_scale: 4}  # few plain rollouts pass a high bar
    data:
      stored: ["${stages}/plain-rollouts"]
    trainer: {limit_val_batches: 0}
  - name: steered-rollouts
    run: sample
    init_from: ${stages}/first-critic/checkpoints/last.ckpt
    model:
      generation: {strength: [0.4, 1], top_p: 0.97, batch_size: 128}
    data: {prompts: 2560}
  - name: critic
    data:
      stored: ["${stages}/plain-rollouts", "${stages}/steered-rollouts"]
