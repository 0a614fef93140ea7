# A critic for an attribute that you have labelled examples of. A classifier is trained on them first, as the reward.
#
#   lit-ctg fit --config critic/examples --data.path labelled.csv --model.label cheerful
#
# --model.backbone is the model to steer, and --model.encoder the one that becomes the classifier.
model:
  class_path: lit_ctg.methods.critic.module.CriticControl
  init_args:
    backbone: openai-community/gpt2
    reward: {classifier: "${stages}/scorer/model", label: wanted, reads: text}
data:
  class_path: lit_ctg.methods.critic.data.CriticData
  init_args: {eval_prompts: 64}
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
