"""TRL's side of tools.benchmarks.ppo. It runs in TRL's own environment, and takes one step for each line of prompts."""

import json
import sys

import torch
from peft import LoraConfig
from transformers import AutoTokenizer, pipeline
from trl import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer

BACKBONE, REWARD = "openai-community/gpt2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
rollouts, updates, tokens = map(int, sys.argv[1:])
tokenizer = AutoTokenizer.from_pretrained(BACKBONE)
tokenizer.pad_token = tokenizer.eos_token
adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", fan_in_fan_out=True, task_type="CAUSAL_LM")
model = AutoModelForCausalLMWithValueHead.from_pretrained(BACKBONE, peft_config=adapter)
config = PPOConfig(batch_size=rollouts, mini_batch_size=rollouts // updates, ppo_epochs=1, learning_rate=1e-5)
trainer, classify = PPOTrainer(config, model, None, tokenizer), pipeline("text-classification", REWARD, top_k=None)
sampling = {
    "do_sample": True,
    "top_k": 0,
    "top_p": 1.0,
    "max_new_tokens": tokens,
    "pad_token_id": tokenizer.eos_token_id,
}

for prompts in map(json.loads, sys.stdin):
    queries = [torch.tensor(tokenizer.encode(prompt)) for prompt in prompts]
    responses = trainer.generate(queries, batch_size=rollouts, return_prompt=False, **sampling)
    texts = [prompt + text for prompt, text in zip(prompts, tokenizer.batch_decode(responses), strict=True)]
    scored = classify(texts, batch_size=rollouts, function_to_apply="none")
    rewards = [torch.tensor(next(item["score"] for item in found if item["label"] == "POSITIVE")) for found in scored]
    trainer.step(queries, responses, rewards)
    print("stepped", flush=True)
