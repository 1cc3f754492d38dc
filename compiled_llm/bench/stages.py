"""compiled-llm bench stages: a pipeline, against one engine that has the cores or the GPU of one stage."""

import itertools
import os
import time
from collections import defaultdict
from dataclasses import dataclass

import torch

from compiled_llm.api.llm import CompiledLLM
from compiled_llm.bench import contenders
from compiled_llm.bench.alternation import ROW_COLUMNS, Contender, summarise, time_rounds, warm_up
from compiled_llm.bench.options import BenchArgs, RoundOptions, StageBenchOptions
from compiled_llm.bench.ranks import undivided
from compiled_llm.bench.report import facts_of, print_report
from compiled_llm.bench.workloads import Request
from model_executor.control import Command, GetWeightBytes, ModelRunner

_WORK_COLUMNS = {"workload": "{workload}", "": "{contender}", "CPU seconds of each rank in a round": "{cpu}"}


@dataclass(frozen=True)
class GetCpuSeconds(Command[list[float]]):
    changes_runner = False

    def run(self, runner: ModelRunner) -> list[float]:
        return [time.process_time()]

    def merge(self, answers: list[list[float]]) -> list[float]:
        return list(itertools.chain(*answers))


def run(args: BenchArgs) -> None:
    options, rounds = args.build(StageBenchOptions), args.build(RoundOptions)
    if (size := args.set_default("pipeline_parallel_size", 2)) == 1:
        raise ValueError("pipeline_parallel_size is what to compare with one stage, so it must be at least 2")
    os.environ["OMP_NUM_THREADS"] = str(options.threads)
    torch.set_num_threads(options.threads)
    alone, rows, work = undivided(args), [], []
    spent: dict[str, list[list[float]]] = defaultdict(list)

    def counted(name: str, llm: CompiledLLM) -> Contender:
        def turn(requests: list[Request]) -> float:
            before, seconds = llm.control(GetCpuSeconds()), contenders.engine(llm)(requests)
            spent[name].append(
                [end - start for start, end in zip(before, llm.control(GetCpuSeconds()), strict=True)]
            )
            return seconds

        return turn

    with CompiledLLM.from_engine_args(args) as several, CompiledLLM.from_engine_args(alone) as one:
        # The first is the one that the other's time is divided by, so that the ratio is the gain.
        field = {name: counted(name, llm) for name, llm in ((f"{size}_stages", several), ("1_stage", one))}
        warm_up(field.values(), vocab_size := contenders.vocab_size(one))
        for workload in options.workloads:
            spent.clear()
            rows += summarise(workload, time_rounds(field, [workload], rounds.rounds, vocab_size)[workload])
            for name, turns in spent.items():
                means = [round(sum(each) / len(each), 3) for each in zip(*turns, strict=True)]
                work.append({"workload": workload, "contender": name, "cpu": means})
        result = {
            **facts_of(one.config),
            "layers_by_stage": several.config.parallel_config.stage_layers,
            "weight_bytes_of_one_stage": sum(one.control(GetWeightBytes())),
            "weight_bytes_by_rank": several.control(GetWeightBytes()),
            "rows": rows,
            "work": work,
        }
    print_report(result, rounds.json, rows=ROW_COLUMNS, work=_WORK_COLUMNS)
