# Tune GPT-2 itself to write positive text, through LoRA. The result is also saved as a stock model, in RUN/model.
#
#   lit-ctg fit --config critic/ppo --data.path REVIEWS
#
# It needs the `lora` extra. For full tuning, add `--model.lora_rank 0 --model.fitting.learning_rate 4e-5`.
model:
  class_path: lit_ctg.methods.critic.ppo.module.PPO
  init_args:
    backbone: openai-community/gpt2
    reward:
      classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english
      label: positive
data:
  class_path: lit_ctg.methods.critic.ppo.data.PPOData
  init_args: {prompts: 1152, batch_size: 64, eval_prompts: 64}
trainer:
  max_epochs: 2
  log_every_n_steps: 1
