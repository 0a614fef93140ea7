# A critic that makes a chat model's replies positive. Only the reply is rewarded and steered.
#
#   lit-ctg fit --config critic/chat --data.path CONVERSATIONS
#
# A row's `messages` may hold a system turn and earlier turns. A plain prompt becomes a user's turn.
model:
  class_path: lit_ctg.methods.critic.module.CriticControl
  init_args:
    backbone: HuggingFaceTB/SmolLM2-135M-Instruct
    reward:
      classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english
      label: positive
      reads: text
    invented_prompts: 0
    generation: {chat: true, max_new_tokens: 32}
data:
  class_path: lit_ctg.methods.critic.data.CriticData
  init_args: {eval_prompts: 32}
trainer:
  max_epochs: 4

stages:
  - name: plain-rollouts
    run: sample
    model:
      generation: {strength: [0], num_samples: 4, batch_size: 128}
    data: {prompts: 768}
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
      generation: {strength: [0.4, 1], num_samples: 2, top_p: 0.97, batch_size: 128}
    data: {prompts: 1024}
  - name: critic
    data:
      stored: ["${stages}/plain-rollouts", "${stages}/steered-rollouts"]
