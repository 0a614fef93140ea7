# A critic that gives a chat model's replies an attribute that you have labelled examples of.
#
#   lit-ctg fit --config critic/chat-examples --data.path labelled.csv --model.label cheerful
#
# The model replies to 150 everyday messages, which were written by a model. --data.prompt_path gives it your own.
model:
  class_path: lit_ctg.methods.critic.module.CriticControl
  init_args:
    backbone: HuggingFaceTB/SmolLM2-135M-Instruct
    reward: {classifier: "${stages}/scorer/model", label: wanted, reads: text}
    invented_prompts: 0
    generation: {chat: true, max_new_tokens: 32}
data:
  class_path: lit_ctg.methods.critic.data.CriticData
  init_args: {prompt_path: "shipped:chat-prompts.jsonl", eval_prompts: 16}
trainer:
  max_epochs: 4

stages:
  - name: scorer
    model:
      class_path: lit_ctg.training.classifiers.RewardClassifier
      init_args: {label: positive}
    data:
      class_path: lit_ctg.data.labelled.ClassifierTexts
      init_args: {max_tokens: 40, batch_size: 32}
    trainer: {max_epochs: 2}
  - name: plain-rollouts
    run: sample
    model:
      generation: {strength: [0], num_samples: 4, batch_size: 128}
    data: {prompts: 512}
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
    data: {prompts: 512}
  - name: critic
    data:
      stored: ["${stages}/plain-rollouts", "${stages}/steered-rollouts"]
