"""Times OpenVINO GenAI on each line of requests from stdin. Runs in the peers' environment, not in ours."""

import json
import sys
import time


def main(gguf: str, threads: str, setting: str) -> None:
    import numpy as np
    import openvino
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.max_num_batched_tokens = 2, 2048
    # Its defaults quantize the cache and the activations, which is faster on some processors only.
    exact = {"KV_CACHE_PRECISION": "f16", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0} if setting == "f16" else {}
    pipeline = genai.ContinuousBatchingPipeline(
        gguf, scheduler, "CPU", {**exact, "INFERENCE_NUM_THREADS": int(threads)}
    )
    for line in sys.stdin:
        requests = json.loads(line)
        prompts = [openvino.Tensor(np.array([prompt], dtype=np.int64)) for prompt, _ in requests]
        configs = [genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True) for _, tokens in requests]
        start = time.perf_counter()
        results = pipeline.generate(prompts, configs)
        seconds = time.perf_counter() - start
        assert [len(result.m_generation_ids[0]) for result in results] == [tokens for _, tokens in requests]
        print("seconds", seconds, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
