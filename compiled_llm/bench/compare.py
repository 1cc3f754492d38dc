"""compiled-llm bench compare: the same weights, threads and token counts on other engines."""

import argparse
import contextlib
import copy
import dataclasses
import json
import logging
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from compilation.errors import ToolchainError
from compilation.options import config, option
from compiled_llm.bench import plot
from compiled_llm.bench.alternation import Contender, Times, print_rows, summarise, time_rounds, warm_up
from compiled_llm.bench.options import PeerFolderOptions, RoundOptions, WorkloadOptions
from compiled_llm.bench.workloads import WORKLOADS
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.parser import add_engine_arguments, read_engine_arguments, silence_stats

if TYPE_CHECKING:
    from compiled_llm.api.llm import CompiledLLM
    from compiled_llm.bench.limits import ModelCosts, PeakMeter

logger = logging.getLogger(__name__)

_GGUF_TYPES = {None: "F16", "int8": "Q8_0", "int4": "Q4_0"}


@config
class PeerOptions:
    """Whom to compare with."""

    peers: list[Literal["llama.cpp", "openvino", "transformers"]] = option(
        ["llama.cpp"], "The first two run on CPU, and `make peers` installs them.", shapes_code=False
    )
    levels: list[int] = option(
        [], "Our optimization levels to run side by side.", shapes_code=False, minimum=0, maximum=3
    )
    plot: str | None = option(None, "Also draw the result into this SVG file.", shapes_code=False)


class CompareArgs(EngineArgs):
    extra_configs = (PeerOptions, PeerFolderOptions, WorkloadOptions, RoundOptions)


@dataclasses.dataclass(frozen=True)
class Standing:
    """One of our engines on one workload."""

    workload: str
    contender: str
    # The fastest peer, and its time over ours in the same round: the median, least and greatest.
    peer: str | None = None
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    # The least time that the machine allows, over our median.
    share_of_limit: float | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser, CompareArgs)


def run(namespace: argparse.Namespace) -> None:
    from compiled_llm.api.llm import CompiledLLM
    from compiled_llm.bench import contenders, limits, peers
    from compiled_llm.explain import machine

    args = read_engine_arguments(namespace, CompareArgs)
    silence_stats(args)
    options, rounds = args.build(PeerOptions), args.build(RoundOptions)
    folder = Path(args.build(PeerFolderOptions).peers_dir).resolve()
    if set(options.peers) - {"transformers"}:
        peers.require(folder, "llama-batched-bench", *["llama-quantize"] * ("llama.cpp" in options.peers))
    if options.plot:
        plot.check_ready(options.plot)
    with contextlib.ExitStack() as stack:
        facts: dict[str, Any] = {}
        ours = {}
        for name, level_args in _our_engines(args, options.levels).items():
            llm = stack.enter_context(CompiledLLM.from_engine_args(level_args))
            ours[name] = contenders.engine(llm)
            warm_up([ours[name]], contenders.vocab_size(llm))
            facts = facts or _describe_engine(llm)
        theirs = _start_peers(llm, options.peers, folder, stack, facts)
        warm_up(theirs.values(), contenders.vocab_size(llm))
        # The meter's buffer will raise the process's own mark.
        peak_resident = machine.peak_resident_bytes()
        costs, meter = _limits(llm)
        times = time_rounds(
            ours | theirs,
            args.build(WorkloadOptions).workloads,
            rounds.rounds,
            contenders.vocab_size(llm),
            after_round=meter.measure if meter else None,
        )
        if len(ours) == 1 and "transformers" not in options.peers:  # the other peers have their own processes
            facts["peak_resident_mb"] = max(peak_resident, machine.resident_bytes()) // 10**6
        facts |= machine.identify(llm.config.device_config.device)
    least = {}
    if costs and meter:
        facts["read_gb_per_second"] = round(meter.peak.bytes / 1e9, 1)
        facts["peak_gflop_per_second"] = round(meter.peak.flops / 1e9)
        least = {name: limits.least_seconds(costs, WORKLOADS[name], meter.peak) for name in times}
    table = [row for name in times for row in standings(name, times[name], list(ours), least.get(name))]
    _report(facts, times, table, rounds.json, options.plot)


def _our_engines(args: CompareArgs, levels: Sequence[int]) -> dict[str, CompareArgs]:
    engines = {}
    for level in levels:
        engines[f"compiled-llm -O{level}"] = changed = copy.copy(args)
        changed.optimization_level = level
    return engines or {"compiled-llm": args}


def _describe_engine(llm: "CompiledLLM") -> dict[str, Any]:
    """While it is the only one in the process."""
    from compiled_llm.bench import contenders, limits
    from compiled_llm.explain import machine

    model = llm.config.model_config
    facts: dict[str, Any] = {"model": model.model, "quantization": model.quantization}
    if runner := contenders.local_runner(llm):
        facts["weight_mb"] = round(limits.weight_bytes(runner.model) / 1e6, 1)
        facts["resident_mb"] = machine.resident_bytes() // 10**6
    return facts


def _start_peers(
    llm: "CompiledLLM", names: Sequence[str], folder: Path, stack: contextlib.ExitStack, facts: dict[str, Any]
) -> dict[str, Contender]:
    import torch

    from compiled_llm.bench import contenders, peers

    model, threads = llm.config.model_config, torch.get_num_threads()
    checkpoint = contenders.checkpoint_of(llm)
    field = {}
    if "llama.cpp" in names:
        gguf = peers.gguf_file(folder, checkpoint)  # refuses a checkpoint that comes quantized
        kind = _GGUF_TYPES[model.quantization]
        facts["llama_cpp_weight_mb"] = round(peers.gguf_weight_bytes(folder, gguf, kind) / 1e6, 1)
        field[f"llama.cpp {kind}"] = contenders.llama_cpp(
            folder, peers.gguf_file(folder, checkpoint, kind), threads
        )
    if "openvino" in names:
        name = "OpenVINO GenAI F16" if model.quantization else "OpenVINO GenAI"
        field[name] = contenders.openvino(folder, peers.gguf_file(folder, checkpoint), threads, stack)
    if "transformers" in names:
        from transformers import AutoModelForCausalLM

        device = llm.config.device_config.device
        dtype = torch.float32 if device == "cpu" else "auto"
        loaded = AutoModelForCausalLM.from_pretrained(model.model, revision=model.revision, dtype=dtype)
        field["Transformers"] = contenders.transformers(loaded.to(device))
    return field


def _limits(llm: "CompiledLLM") -> tuple["ModelCosts", "PeakMeter"] | tuple[None, None]:
    from compilation.cache.store import CompileCache
    from compiled_llm.bench import contenders, limits

    runner, device = contenders.local_runner(llm), llm.config.device_config.device
    if runner is None or llm.config.speculative_config:
        logger.warning("The machine's limit is left out: it holds for one rank, without speculation.")
        return None, None
    costs = limits.ModelCosts(runner.model, device)
    try:
        meter = limits.PeakMeter(device, costs.step_bytes, CompileCache(llm.config.compilation_config))
    except ToolchainError as error:
        logger.warning("The machine's limit is left out. %s", error)
        return None, None
    meter.measure()
    return costs, meter


def standings(
    workload: str, times: Times, ours: Sequence[str], least_seconds: float | None
) -> list[Standing]:
    peer = min(times.keys() - ours, key=lambda name: statistics.median(times[name]), default=None)
    rows = []
    for name in ours:
        share = least_seconds and least_seconds / statistics.median(times[name])
        if peer is None:
            rows.append(Standing(workload, name, share_of_limit=share))
        else:
            _, theirs = summarise(workload, {name: times[name], peer: times[peer]})
            rows.append(
                Standing(workload, name, peer, theirs.ratio, theirs.ratio_low, theirs.ratio_high, share)
            )
    return rows


def _report(
    facts: Mapping[str, Any],
    times: Mapping[str, Times],
    table: Sequence[Standing],
    as_json: bool,
    svg: str | None,
) -> None:
    rows = [row for workload in times for row in summarise(workload, times[workload])]
    result = {
        **facts,
        "rows": [*map(dataclasses.asdict, rows)],
        "standings": [*map(dataclasses.asdict, table)],
    }
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        print_rows(rows, facts, as_json=False)
        width = max(len(row.contender) for row in table)
        print(f"\n{'workload':<9} {'':<{width}}  of the limit  speed relative to the fastest peer")
        for row in table:
            share = "" if row.share_of_limit is None else f"{row.share_of_limit:.0%}"
            lead = "no peer runs it"
            if row.peer:
                lead = f"{row.speedup:.2f} ({row.speedup_low:.2f} to {row.speedup_high:.2f}) {row.peer}"
            print(f"{row.workload:<9} {row.contender:<{width}}  {share:>12}  {lead}")
    if svg:
        plot.draw([result], svg)
