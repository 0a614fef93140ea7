# A critic on top of a model that critic/ppo has tuned.
#
#   lit-ctg fit --config critic/after-ppo --data.path REVIEWS --model.backbone runs/critic-ppo/model
model:
  class_path: lit_ctg.methods.critic.module.CriticControl
  init_args:
    backbone: runs/critic-ppo/model
    reward:
      classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english
      label: positive
    fitting: {reward_bar: 0.5}  # the tuned model's median text is very positive already
    generation: {candidates: 4000, exponent: 6}
data:
  class_path: lit_ctg.methods.critic.data.CriticData
  init_args: {eval_prompts: 64}
trainer:
  max_epochs: 4

stages:
  - name: plain-rollouts
    run: sample
    model:
      generation: {strength: [0], num_samples: 2, top_p: 0.97, batch_size: 128}
    data: {prompts: 3072}
  - name: critic
    data:
      stored: ["${stages}/plain-rollouts"]
