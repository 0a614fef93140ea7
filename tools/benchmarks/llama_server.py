"""A model behind llama.cpp's server, on loopback. It needs `pip install gguf`."""

import json
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lit_ctg.generation.backbone import LocalBackbone
from tools.benchmarks.commands import wait_until_healthy

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def convert(path: Path, model: str = MODEL, precision: str = "Q8_0") -> None:
    """Of a Llama with SmolLM2's tokenizer, or of GPT-2."""
    import gguf

    source = LocalBackbone(model)
    config, tokenizer, writer = source.config, source.tokenizer, gguf.GGUFWriter(path, source.config.model_type)
    is_llama = config.model_type == "llama"
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size if is_llama else 4 * config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if is_llama:
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
        writer.add_chat_template(tokenizer.chat_template)
    else:
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm" if is_llama else "gpt-2")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(config.vocab_size))))
    writer.add_token_types([3 if token in tokenizer.added_tokens_decoder else 1 for token in range(config.vocab_size)])
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": getattr(config, "num_key_value_heads", None)}
    for name, weight in source.load().named_parameters():
        values = (weight.t() if ".c_" in name else weight).detach().contiguous().numpy()  # GPT-2 keeps them transposed
        if count := heads.get(name.split(".")[-2]):  # llama.cpp pairs the rotary dimensions differently
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        kind = gguf.GGMLQuantizationType[precision if values.ndim == 2 and "wpe" not in name else "F32"]
        writer.add_tensor(
            names.get_name(name, try_suffixes=(".weight", ".bias")), gguf.quantize(values, kind), raw_dtype=kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def serving(program: str, weights: Path, port: int, threads: int) -> Iterator[list[object]]:
    """Yields the options that name the endpoint. The port is fixed, as the cache of replies is kept by address."""
    if not weights.exists():
        convert(weights)
    with socket.create_server(("127.0.0.1", port)):  # refuses a port that something else is using
        pass
    # Its own defaults would cut the tail further than the top-p that is asked for.
    options = f"--host 127.0.0.1 --port {port} -t {threads} -np 16 -c {16 * 512} --top-k 0 --min-p 0".split()
    with subprocess.Popen([program, "-m", weights, *options], stderr=subprocess.DEVNULL) as server:
        try:
            wait_until_healthy(server, port)
            yield ["--api_url", f"http://127.0.0.1:{port}/v1", "--api_model", "smollm2", "--api_concurrency", 16]
        finally:
            server.terminate()
