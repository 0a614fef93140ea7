# A critic that steers GPT-2 to positive text, with prompts from the openings of your own texts.
#
#   lit-ctg fit --config critic/sentiment --data.path REVIEWS
#
# Add `--model.reward.label negative` for the other class. The rollouts take 2.3 GB of disk.
model:
  class_path: lit_ctg.methods.critic.module.CriticControl
  init_args:
    backbone: openai-community/gpt2
    reward:
      classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english
      label: positive
data:
  class_path: lit_ctg.methods.critic.data.CriticData
  init_args: {eval_prompts: 64}
trainer:
  max_epochs: 4

# Each critic steers the next rollouts, so the last one has seen the texts that steering leads to.
stages:
  - name: plain-rollouts
    run: sample
    model:
      generation: {strength: [0], num_samples: 2, batch_size: 128}
    data: {prompts: 3072}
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
    data: {prompts: 3072}
  - name: second-critic
    data:
      stored: ["${stages}/plain-rollouts", "${stages}/steered-rollouts"]
    trainer: {limit_val_batches: 0}
  - name: more-rollouts
    run: sample
    init_from: ${stages}/second-critic/checkpoints/last.ckpt
    model:
      generation: {strength: [0.3, 0.7], top_p: 0.97, batch_size: 128}
    data: {prompts: 4096}
  - name: critic
    model:
      generation: {candidates: 4000, exponent: 10}  # a wider choice of words keeps Dist-2 up after negative prompts
    data:
      stored: ["${stages}/plain-rollouts", "${stages}/steered-rollouts", "${stages}/more-rollouts"]
