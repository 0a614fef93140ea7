"""Tiny random models of today's families. Every size is set, as a config's defaults can exhaust a machine."""

import torch
import transformers as tf

from tests import tiny

IDS = {"eos_token_id": 0, "bos_token_id": 0, "pad_token_id": 1}
SMALL = {"vocab_size": 330, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3} | IDS
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 48}
DENSE = SMALL | HEADS | {"max_position_embeddings": 128}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
PER_LAYER = {"vocab_size_per_layer_input": 330, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 0}
MAMBA = SMALL | {"state_size": 4, "time_step_rank": 4}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 8}

FAMILIES = {
    "qwen3": DENSE,
    "qwen3_moe": DENSE | EXPERTS,
    "qwen3_next": DENSE | EXPERTS | LINEAR | {"shared_expert_intermediate_size": 16},
    "qwen3_5_text": DENSE | LINEAR | {"head_dim": 32},
    "gemma3_text": DENSE | WINDOWS,
    "gemma3n_text": DENSE | WINDOWS | PER_LAYER | {"laurel_rank": 4, "activation_sparsity_pattern": [0.0, 0.0]},
    "gemma4_text": DENSE | WINDOWS | PER_LAYER | {"global_head_dim": 8},
    "llama4_text": DENSE | {"intermediate_size_mlp": 48, "num_local_experts": 2, "attention_chunk_size": 8},
    "gpt_oss": DENSE | WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2": DENSE | {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": DENSE
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 2, "shared_intermediate_size": 16}
    | {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8},
    "phi3": DENSE | {"original_max_position_embeddings": 128},
    "deepseek_v3": DENSE
    | {"num_key_value_heads": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "q_lora_rank": 8, "kv_lora_rank": 8}
    | {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8},
    "smollm3": DENSE,
    "mistral3": {
        "text_config": DENSE | {"model_type": "mistral"},
        "vision_config": VISION | {"model_type": "pixtral", "image_size": 16, "patch_size": 8},
        "image_token_index": 329,
    },
    "mamba": MAMBA,
    "falcon_mamba": MAMBA,
    "rwkv": SMALL | {"attention_hidden_size": 32, "intermediate_size": 48, "context_length": 128},
    "recurrent_gemma": SMALL
    | HEADS
    | {"lru_width": 32, "attention_window_size": 64, "block_types": ["recurrent", "attention"]},
    "bart": {"vocab_size": 330, "d_model": 32, "init_std": 0.3, "decoder_start_token_id": 1, "forced_bos_token_id": 7}
    | {f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "attention_heads")}
    | {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "max_position_embeddings": 128, "forced_eos_token_id": 0}
    | IDS,
    "t5gemma": {"encoder": DENSE | WINDOWS, "decoder": DENSE | WINDOWS, "vocab_size": 330} | IDS,
}


def save(kind, folder, tokenizer=None, **generation):
    """`generation` goes into the model's generation config."""
    torch.manual_seed(0)
    sizes = dict(FAMILIES[kind])
    generation |= {name: sizes.pop(name) for name in list(sizes) if name.startswith("forced_")}
    config = tf.AutoConfig.for_model(kind, **sizes)
    auto = tf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else tf.AutoModelForCausalLM
    model = (tf.AutoModelForImageTextToText if kind == "mistral3" else auto).from_config(config)
    assert sum(weight.numel() for weight in model.parameters()) < 2_000_000
    model.generation_config.update(**generation)
    model.save_pretrained(folder)
    (tokenizer or tiny.byte_level()).save_pretrained(folder)
    return str(folder)
