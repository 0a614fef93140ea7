"""Plain vLLM, in its own environment: python vllm_worker.py MODEL DTYPE. It does a job for each line that it reads."""

import json
import sys

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    options = {"distributed_executor_backend": "uni", "gpu_memory_utilization": 0.1, "max_model_len": 1024}
    llm = LLM(sys.argv[1], dtype=sys.argv[2], kv_cache_memory_bytes=2 << 30, **options)
    for line in sys.stdin:
        prompts, sampling = json.loads(line)
        llm.reset_prefix_cache()  # ours lasts for one call
        outputs = llm.generate(prompts, SamplingParams(**sampling), use_tqdm=False)
        print("tokens", sum(len(output.outputs[0].token_ids) for output in outputs), flush=True)
