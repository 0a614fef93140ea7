# Steer GPT-2 to positive text, in about five minutes on two cores. It needs no data of yours.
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
    eval_prompts: 32
trainer:
  max_epochs: 4

stages:
  - name: plain-rollouts
    run: sample
    model:
      generation: {strength: [0], num_samples: 2, batch_size: 128}
    data: {prompts: 4096}
  - name: first-critic
    data:
      stored: ["${stages}/plain-rollouts"]
    trainer: {limit_val_batches: 0}
  - name: steered-rollouts
    run: sample
    init_from: ${stages}/first-critic/checkpoints/last.ckpt
    model:
      generation: {strength: [0.25, 0.6], top_p: 0.97, batch_size: 128}
    data: {prompts: 4096}
  - name: critic
    data:
      stored: ["${stages}/plain-rollouts", "${stages}/steered-rollouts"]
