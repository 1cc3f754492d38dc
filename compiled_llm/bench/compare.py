"""compiled-llm bench compare: the same weights, threads and token counts on other engines."""

import contextlib
import dataclasses
import functools
import logging
import operator
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import torch

from compilation.cache.store import CompileCache
from compilation.errors import ToolchainError
from compiled_llm.api.llm import CompiledLLM
from compiled_llm.bench import contenders, limits, peers, plot
from compiled_llm.bench.alternation import ROW_COLUMNS, Contender, Times, summarise, time_rounds, warm_up
from compiled_llm.bench.options import (
    BenchArgs,
    PeerFolderOptions,
    PeerOptions,
    RoundOptions,
    WorkloadOptions,
)
from compiled_llm.bench.report import print_report
from compiled_llm.bench.workloads import WORKLOADS
from compiled_llm.explain import machine

logger = logging.getLogger(__name__)

_GGUF_TYPES = {None: ("F16", "BF16"), "int8": ("Q8_0",), "fp8": ("Q8_0",), "int4": ("Q4_K_M", "Q4_0")}
_BARE_LOOPS = "bare loops"
_STANDING_COLUMNS = {
    "workload": "{workload}",
    "": "{contender}",
    "of the limit": "{share_of_limit:.0%}",
    "round by round": "{share_by_round:.0%}",
    "speed relative to the fastest peer": "{speedup:.2f} ({speedup_low:.2f} to {speedup_high:.2f}) {peer}",
}


@dataclasses.dataclass(frozen=True)
class Standing:
    """One of our engines, or the bare loops, on one workload."""

    workload: str
    contender: str
    # The fastest peer, and its time over ours in the same round: the median, least and greatest.
    peer: str | None = None
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    # The least time that the machine allows, over our median.
    share_of_limit: float | None = None
    # The median of that share, with each round held to the machine as it was then.
    share_by_round: float | None = None


def run(args: BenchArgs) -> None:
    options, rounds = args.build(PeerOptions), args.build(RoundOptions)
    folder = Path(args.build(PeerFolderOptions).peers_dir).resolve()
    if set(options.peers) - {"transformers"}:
        peers.require(folder, "llama-batched-bench", *["llama-quantize"] * ("llama.cpp" in options.peers))
    if options.plot:
        plot.check_ready(options.plot)
    levels = {f"compiled-llm -O{level}": args.changed(optimization_level=level) for level in options.levels}
    workloads = args.build(WorkloadOptions).workloads
    with contextlib.ExitStack() as stack:
        facts: dict[str, Any] = {}
        ours, engines = {}, []
        for name, level_args in (levels or {"compiled-llm": args}).items():
            llm = stack.enter_context(CompiledLLM.from_engine_args(level_args))
            engines.append(llm)
            ours[name] = contenders.engine(llm)
            warm_up([ours[name]], contenders.vocab_size(llm))
            facts = facts or _describe_engine(llm)
        if options.bare_loops and llm.config.device_config.device != "cpu":
            raise ValueError("--bare-loops works only on CPU")
        theirs = _start_peers(llm, options.peers, folder, stack, facts)
        warm_up(theirs.values(), contenders.vocab_size(llm))
        # The meter's buffer will raise the process's own mark.
        peak_resident = machine.peak_resident_bytes()
        costs, meter = _limits(engines)
        if meter and options.bare_loops:
            theirs[_BARE_LOOPS] = lambda asked: meter.bare_seconds(
                [(len(request.prompt), request.output_tokens) for request in asked]
            )
        after_round = meter.measure if meter else None
        times = time_rounds(ours | theirs, workloads, rounds.rounds, contenders.vocab_size(llm), after_round)
        if len(ours) == 1 and "transformers" not in options.peers:  # the other peers have their own processes
            facts["peak_resident_mb"] = max(peak_resident, psutil.Process().memory_info().rss) // 10**6
        facts |= machine.identify(llm.config.device_config.device)
    least: dict[str, float] = {}
    least_by_round: dict[str, list[float]] = {}
    if costs and meter:
        facts["read_gb_per_second"] = round(meter.peak.bytes / 1e9, 1)
        facts["peak_gflop_per_second"] = round(meter.peak.flops / 1e9)
        peaks = iter(meter.peaks_of_rounds())
        for name in times:
            least_at = functools.partial(limits.least_seconds, costs, WORKLOADS[name])
            least[name] = least_at(meter.peak)
            least_by_round[name] = [least_at(next(peaks)) for _ in range(rounds.rounds)]
    table = [
        row
        for name in times
        for row in standings(name, times[name], list(ours), least.get(name), least_by_round.get(name, ()))
    ]
    rows = [row for name in times for row in summarise(name, times[name])]
    result = {**facts, "rows": rows, "standings": [*map(vars, table)]}
    print_report(result, rounds.json, rows=ROW_COLUMNS, standings=_STANDING_COLUMNS)
    if options.plot:
        plot.draw([result], options.plot)


def _describe_engine(llm: CompiledLLM) -> dict[str, Any]:
    """While it is the only one in the process."""
    model = llm.config.model_config
    facts: dict[str, Any] = {"model": model.model, "quantization": model.quantization}
    if runner := contenders.local_runner(llm):
        facts["weight_mb"] = round(limits.weight_bytes(runner.model) / 1e6, 1)
        facts["resident_mb"] = psutil.Process().memory_info().rss // 10**6
    return facts


def _start_peers(
    llm: CompiledLLM, names: Sequence[str], folder: Path, stack: contextlib.ExitStack, facts: dict[str, Any]
) -> dict[str, Contender]:
    model, threads = llm.config.model_config, torch.get_num_threads()
    checkpoint = contenders.checkpoint_of(llm.config)
    field = {}
    given = checkpoint.folder / checkpoint.gguf_files[0] if checkpoint.gguf_files else None
    if "llama.cpp" in names and given:
        stored = checkpoint.gguf(download=True).tensors.values()
        facts["llama_cpp_weight_mb"] = round(sum(tensor.nbytes for tensor in stored) / 1e6, 1)
        field["llama.cpp"] = contenders.llama_cpp(folder, given, threads)
    elif "llama.cpp" in names:
        gguf = peers.gguf_file(folder, checkpoint)  # refuses a checkpoint that comes quantized
        kinds = _GGUF_TYPES[model.quantization]
        facts["llama_cpp_weight_mb"] = round(peers.gguf_weight_bytes(folder, gguf, kinds[0]) / 1e6, 1)
        for kind in kinds:
            field[f"llama.cpp {kind}"] = contenders.llama_cpp(
                folder, peers.gguf_file(folder, checkpoint, kind), threads
            )
    if "openvino" in names:
        gguf = given or peers.gguf_file(folder, checkpoint)
        for setting in ("defaults", "f16"):
            field[f"OpenVINO GenAI {setting}"] = contenders.openvino(folder, gguf, threads, setting, stack)
    if "transformers" in names:
        from transformers import AutoModelForCausalLM

        device = llm.config.device_config.device
        dtype = torch.float32 if device == "cpu" else "auto"
        where = {"gguf_file": given.name} if given else {"revision": model.revision}
        loaded = AutoModelForCausalLM.from_pretrained(
            given.parent if given else model.model, dtype=dtype, **where
        )
        field["Transformers"] = contenders.transformers(loaded.to(device))
    return field


def _limits(engines: Sequence[CompiledLLM]) -> tuple[limits.ModelCosts, limits.PeakMeter] | tuple[None, None]:
    """Levels differ in their arithmetic and their weights' bytes. All are held to the strictest limit."""
    llm, runners = engines[0], [*filter(None, map(contenders.local_runner, engines))]
    if not runners or llm.config.speculative_config:
        logger.warning("The machine's limit is left out: it holds for one rank, without speculation.")
        return None, None
    each_costs = (limits.ModelCosts(runner.model) for runner in runners)
    costs = min(each_costs, key=lambda each: (each.input_bits, each.step_bytes))
    cache = CompileCache(llm.config.compilation_config, announce=False)
    try:
        meter = limits.PeakMeter(llm.config.device_config.device, costs, cache)
    except ToolchainError as error:
        logger.warning("The machine's limit is left out. %s", error)
        return None, None
    meter.measure()
    return costs, meter


def standings(
    workload: str,
    times: Times,
    ours: Sequence[str],
    least_seconds: float | None,
    least_by_round: Sequence[float] = (),
) -> list[Standing]:
    rivals = times.keys() - {*ours, _BARE_LOOPS}
    peer = min(rivals, key=lambda name: statistics.median(times[name]), default=None)
    rows = []
    for name in [*ours, *times.keys() & {_BARE_LOOPS}]:
        share = least_seconds and least_seconds / statistics.median(times[name])
        shares = list(map(operator.truediv, least_by_round, times[name]))
        by_round = statistics.median(shares) if shares else None
        if peer is None or name == _BARE_LOOPS:
            rows.append(Standing(workload, name, share_of_limit=share, share_by_round=by_round))
        else:
            _, theirs = summarise(workload, {name: times[name], peer: times[peer]})
            spread = theirs.ratio, theirs.ratio_low, theirs.ratio_high
            rows.append(Standing(workload, name, peer, *spread, share, by_round))
    return rows
