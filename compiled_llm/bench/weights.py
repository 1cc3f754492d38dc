"""compiled-llm bench weights: what an update costs, what adapters cost, and what sleep gives back."""

import ctypes
import gc
import json
import mmap
import random
import statistics
import tempfile
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import save_file
from torch import Tensor

from compiled_llm.api.llm import CompiledLLM
from compiled_llm.bench import contenders
from compiled_llm.bench.alternation import alternate
from compiled_llm.bench.contenders import seconds_of
from compiled_llm.bench.limits import weight_bytes
from compiled_llm.bench.options import BenchArgs, MeasurementOptions, RoundOptions
from compiled_llm.bench.report import facts_of, print_report
from compiled_llm.bench.workloads import WARM_UP, WORKLOADS, Request, make_requests
from compiled_llm.requests.lora_request import LoRARequest
from model_executor.lora.folder import CONFIG_FILE, WEIGHTS_FILE

_ADAPTERS, _RANK = 4, 16
_MIB = 2**20


def run(args: BenchArgs) -> None:
    wanted, rounds = args.build(MeasurementOptions).measurements, args.build(RoundOptions)
    with CompiledLLM.from_engine_args(args) as llm:
        facts = facts_of(llm.config)
        if "sleep" in wanted:  # first, while the process holds nothing else that might be freed meanwhile
            facts |= _sleep(llm)
        if "lora" in wanted:
            facts |= _lora(llm, args, rounds.rounds)
        if "update" in wanted:
            facts |= _update(llm, rounds.rounds)
    print_report(facts, rounds.json)


def _update(llm: CompiledLLM, rounds: int) -> dict[str, float]:
    """From tensors in the checkpoint's type, and from fp32 ones, as a trainer may hold them."""
    model, device = _transformers_model(llm, shapes_only=False), llm.config.device_config.device
    stored = {name: weight.detach().to(device, copy=True) for name, weight in model.named_parameters()}
    sources = {"update": stored, "fp32_update": {name: weight.float() for name, weight in stored.items()}}
    run, rng, ((prompt, output),) = contenders.engine(llm), random.Random(0), WORKLOADS["single"]

    def generation_seconds(lengths: list[tuple[int, int]]) -> float:
        return run(make_requests(lengths, contenders.vocab_size(llm), rng))

    generation_seconds(WARM_UP)
    figures: dict[str, list[float]] = {}
    for _ in range(rounds):
        step = (generation_seconds([(prompt, output)]) - generation_seconds([(prompt, 1)])) / (output - 1)
        figures.setdefault("decode_step_seconds", []).append(step)
        for name, tensors in sources.items():
            seconds = seconds_of(llm.update_weights, tensors)
            figures.setdefault(f"{name}_seconds", []).append(seconds)
            figures.setdefault(f"{name}_in_decode_steps", []).append(seconds / step)
    return {name: statistics.median(values) for name, values in figures.items()}


def _lora(llm: CompiledLLM, args: BenchArgs, rounds: int) -> dict[str, float]:
    if llm.config.lora_config.enable_lora:
        raise ValueError("the benchmark starts its own engine with LoRA; leave out --enable-lora")
    args = args.changed(enable_lora=True, max_loras=_ADAPTERS, max_lora_rank=_RANK)
    with tempfile.TemporaryDirectory() as folder, CompiledLLM.from_engine_args(args) as tuned:
        model = _transformers_model(llm, shapes_only=True)
        adapters = [_save_adapter(model, Path(folder), number) for number in range(1, _ADAPTERS + 1)]
        contenders.engine(tuned, adapters)([Request([0], 1)] * _ADAPTERS)  # reads them into their slots
        field = {
            "without_lora": contenders.engine(llm),
            "no_adapter": contenders.engine(tuned),
            "four_adapters": contenders.engine(tuned, adapters),
        }
        first, *others = alternate(field, ["batch"], rounds, contenders.vocab_size(llm))
    figures = {"without_lora_seconds": first.seconds}
    for row in others:
        figures[f"{row.contender}_speed"] = 1 / row.ratio
        figures[f"{row.contender}_speed_least"] = 1 / row.ratio_high
        figures[f"{row.contender}_speed_greatest"] = 1 / row.ratio_low
    return figures


def _sleep(llm: CompiledLLM) -> dict[str, float]:
    """The whole process, or the whole GPU, is measured, after `batch` has filled part of the cache."""
    if (runner := contenders.local_runner(llm)) is None:
        raise ValueError("sleep is measured on one rank; leave it out of --measurements")
    contenders.engine(llm)(make_requests(WORKLOADS["batch"], runner.vocab_size, random.Random(0)))
    weights = weight_bytes(runner.model)
    cache = sum(map(_resident_bytes, runner.caches))
    runner.graphs.release_activations()  # Sleep frees these activations too, which would flatter the share.
    before = _bytes_in_use(runner.context.device)
    sleep_seconds = seconds_of(llm.sleep, 2)
    given_back = before - _bytes_in_use(runner.context.device)
    return {
        "weights_mib": weights / _MIB,
        "resident_cache_mib": cache / _MIB,
        "given_back_mib": given_back / _MIB,
        "given_back_share": given_back / (weights + cache),
        "sleep_seconds": sleep_seconds,
        "wake_up_seconds": seconds_of(llm.wake_up),
    }


def _transformers_model(llm: CompiledLLM, shapes_only: bool) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    options, load = llm.config.model_config, llm.config.load_config
    hub: Any = {"revision": options.revision, "cache_dir": load.download_dir, "token": options.hf_token}
    if not shapes_only and load.load_format != "dummy":
        return AutoModelForCausalLM.from_pretrained(options.model, dtype="auto", **hub)
    with torch.device("meta" if shapes_only else "cpu"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model, **hub))


def _save_adapter(model: Any, parent: Path, number: int) -> LoRARequest:
    """In fp32, as PEFT saves them."""
    tensors = {}
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and name != "lm_head":
            for key, shape in (("A", (_RANK, layer.in_features)), ("B", (layer.out_features, _RANK))):
                tensors[f"base_model.model.{name}.lora_{key}.weight"] = 0.01 * torch.randn(shape)
    folder = parent / str(number)
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS_FILE)
    (folder / CONFIG_FILE).write_text(json.dumps({"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK}))
    return LoRARequest(folder.name, number, folder)


def _resident_bytes(cache: Tensor) -> int:
    size = cache.untyped_storage().nbytes()
    if cache.is_cuda:
        return size
    pages = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
    if ctypes.CDLL(None).mincore(ctypes.c_void_p(cache.data_ptr()), ctypes.c_size_t(size), pages):
        raise OSError("mincore cannot tell which pages of the cache are resident")
    return sum(flags & 1 for flags in pages.raw) * mmap.PAGESIZE


def _bytes_in_use(device: torch.device) -> int:
    gc.collect()
    if device.type == "cpu":
        return psutil.Process().memory_info().rss
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return total - free
