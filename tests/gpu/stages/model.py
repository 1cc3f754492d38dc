"""Measures and verifies one model of full size, on random weights and with the tiles that the sweep chose."""

import functools
import json
import random
import sys
import time

import pytest
import torch

from compiled_llm import CompiledLLM, SamplingParams
from compiled_llm.bench import contenders
from compiled_llm.bench.workloads import make_requests
from model_executor.formats.floats import PlainMatrix
from model_executor.kernels.triton import tiles
from model_executor.runner.gpu_kernels import attention_works, linear_works
from tests.gpu.device import REHEARSING, TRITON, stand_in_if_rehearsing
from tests.gpu.stages.common import SIZES, arguments, record, recorded
from tests.support.engines import metric, runner_of

SAMPLING = {"greedy": {"temperature": 0}, "sampled": {"temperature": 0.8, "top_k": 50, "top_p": 0.9}}
# By model and batch, the share of its floor that a greedy decode step should reach on an H100.
GOALS = {
    ("Llama-3-8B", 1): 0.85,
    ("Qwen3-0.6B", 1): 0.55,
    ("Llama-3-8B", 256): 0.75,
    ("Qwen3-0.6B", 256): 0.75,
}


def start(results, name, **options):
    folder = results / "models" / name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SIZES.models[name]))
    return CompiledLLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        disable_log_stats=True,
        profiler_config={"profiler": "torch", "torch_profiler_dir": str(results / "profiles" / name)},
        **{**TRITON, **options, **SIZES.engine},
    )


def decode_seconds(llm, batch, context, sampling, profile=False):
    """Of one step, or None if the pool is too small. Each call has the same prompts, which stay cached."""
    engine, preemptions = llm._engine, metric(llm, "num_preemptions")
    params = SamplingParams(**sampling, max_tokens=None, ignore_eos=True, detokenize=False)
    prompts = make_requests([(context, 1)] * batch, engine.runner.vocab_size, random.Random(0))
    requests = [engine.requests.create({"prompt_token_ids": each.prompt}, params) for each in prompts]
    for request in requests:
        engine.add(request, lambda _: None)
    try:
        while any(request.metrics.first_token_time is None for request in requests):
            engine.step()
            if metric(llm, "num_preemptions") > preemptions:
                return None
        engine.step()
        if profile:
            llm.start_profile()
        begin = time.perf_counter()
        for _ in range(SIZES.decode_steps):
            engine.step()
        seconds = (time.perf_counter() - begin) / SIZES.decode_steps
        if profile:
            llm.stop_profile()
        return seconds if metric(llm, "num_preemptions") == preemptions else None
    finally:
        engine.abort([request.request_id for request in requests])


def step_bytes(llm, tokens):
    """A step reads every weight but an embedding that is not tied, and the cache of so many tokens."""
    model = runner_of(llm).model
    spec, weights = model.spec, sum(each.nbytes for each in model.parameters())
    unread = 0 if spec.tie_embeddings else 2 * spec.vocab_size * spec.hidden_size
    return weights - unread + tokens * len(spec.layers) * 2 * spec.num_kv_heads * spec.head_dim * 2


def is_fused(llm):
    return any(part.is_fused for part in runner_of(llm).model.modules() if isinstance(part, PlainMatrix))


def measure_decode(llm, results, name, batch, context, kind):
    seconds, card = decode_seconds(llm, batch, context, SAMPLING[kind]), recorded(results, "card")
    floor = card and step_bytes(llm, batch * context) / (card["read_gb_per_second"] * 1e9)
    record(
        results,
        "decode",
        model=name,
        batch=batch,
        sampling=kind,
        fused_matmuls=is_fused(llm),
        ms=seconds and 1e3 * seconds,
        share_of_floor=seconds and floor and floor / seconds,
        goal=GOALS.get((name, batch)),
    )


def main():
    args, problems = arguments(), []
    results, name, note = args.results, args.model, functools.partial(record, args.results, model=args.model)
    stand_in_if_rehearsing(pytest.MonkeyPatch())
    if args.compile_only:  # It is not known yet which of the two the sweep will choose.
        for fused in (True, False):
            start(results, name, fuse_decode_matmuls=fused, num_gpu_blocks_override=4096).close()
        return

    free, total = (0, 0) if REHEARSING else torch.cuda.mem_get_info()
    with start(results, name) as llm:
        runner, fused = runner_of(llm), is_fused(llm)
        works = [*linear_works(runner.model, runner.context), *attention_works(runner.model, runner.context)]
        untuned = {str(work.shape) for work in works if not tiles.find(runner.context.device, work.shape)}
        note(
            "start",
            seconds=llm.compile_report().startup_seconds,
            fused_matmuls=fused,
            untuned=sorted(untuned),
        )
        for batch, context in SIZES.decodes:
            for kind in SAMPLING:
                measure_decode(llm, results, name, batch, context, kind)
        prefill = contenders.engine(llm)
        for tokens in SIZES.prefills:
            requests = make_requests([(tokens, 1)], runner.vocab_size, random.Random(0))
            note("prefill", tokens=tokens, ms=1e3 * min(prefill(requests) for _ in range(2)))
        used = 0 if REHEARSING else free - torch.cuda.mem_get_info()[0]
        allowed = int(total * llm.config.cache_config.gpu_memory_utilization)
        note("memory", used_bytes=used, allowed_bytes=allowed)
        problems += [f"The engine took {used} bytes of the {allowed} allowed."] * (used > allowed)
        report = llm.verify(bisect=False)
        note("verify", passed=bool(report), steps=len(report.steps))
        problems += [] if report else [str(report)]
        decode_seconds(llm, *SIZES.decodes[0], SAMPLING["sampled"], profile=True)
    with start(results, name, fuse_decode_matmuls=not fused) as llm:
        measure_decode(llm, results, name, *SIZES.decodes[0], "greedy")
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
