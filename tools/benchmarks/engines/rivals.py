"""vLLM and llama.cpp, with no control, on loopback."""

import json
import os
import socket
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import torch

from tools.benchmarks.commands import wait_until_healthy
from tools.benchmarks.llama_server import convert

TOKENS, TOP_P = 64, 0.9
VLLM = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_NO_USAGE_STATS": "1"}
VLLM |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
Write = Callable[[list[str]], None]


@contextmanager
def _running(command: list[Any], **options: Any) -> Iterator[subprocess.Popen[str]]:
    environment = os.environ | VLLM | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
    with subprocess.Popen(list(map(str, command)), text=True, env=environment, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def _server(*command: Any) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with _running([*command, "--host", "127.0.0.1", "--port", port]) as server:
        wait_until_healthy(server, port)
        yield f"http://127.0.0.1:{port}"


@contextmanager
def vllm(environment: Path, model: str, dtype: str) -> Iterator[Write]:
    """Compiled, which is its default."""
    command = [environment / "bin/python", Path(__file__).with_name("vllm_worker.py"), model, dtype]
    with _running(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:

        def write(prompts: list[str]) -> None:
            sampling = {"max_tokens": TOKENS, "ignore_eos": True, "top_p": TOP_P}
            print(json.dumps([prompts, sampling]), file=worker.stdin, flush=True)
            answer = next(line for line in worker.stdout or () if line.startswith("tokens"))
            assert int(answer.split()[1]) == TOKENS * len(prompts)

        yield write


def vllm_server(environment: Path, model: str, dtype: str) -> Any:
    options = f"--dtype {dtype} --served-model-name model --max-model-len 1024 --distributed-executor-backend uni"
    memory = f"--gpu-memory-utilization 0.1 --kv-cache-memory-bytes {2 << 30}"
    # What `vllm serve` runs. In the CPU build, that command looks for a package of another name.
    program = environment / "bin/python", "-m", "vllm.entrypoints.openai.api_server"
    return _server(*program, "--model", model, *options.split(), *memory.split())


@contextmanager
def llama_cpp(program: Path, model: str, dtype: str) -> Iterator[Write]:
    with TemporaryDirectory() as folder:
        convert(weights := Path(folder, "model.gguf"), model, {"float32": "F32", "bfloat16": "BF16"}[dtype])
        with _server(program, "-m", weights, "-t", torch.get_num_threads(), "-np", 1, "-c", 1024) as address:

            def write(prompts: list[str]) -> None:
                body = {"n_predict": TOKENS, "ignore_eos": True, "cache_prompt": False, "prompt": prompts[0]}
                body |= {"temperature": 1, "top_p": TOP_P, "top_k": 0, "min_p": 0}
                assert httpx.post(f"{address}/completion", json=body, timeout=None).json()["tokens_predicted"] == TOKENS

            yield write
