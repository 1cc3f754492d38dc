"""compiled-llm bench levels: what each level, and each part of the default one, contributes."""

import contextlib
from collections.abc import Iterator

from compiled_llm.api.llm import CompiledLLM
from compiled_llm.bench import contenders
from compiled_llm.bench.alternation import ROW_COLUMNS, Contender, Row, summarise, time_rounds, warm_up
from compiled_llm.bench.options import (
    ENGINE_VARIANTS,
    PASS_VARIANTS,
    BenchArgs,
    RoundOptions,
    VariantOptions,
    WorkloadOptions,
)
from compiled_llm.bench.report import facts_of, print_report


def run(args: BenchArgs) -> None:
    """The variants alternate with -O2 one after another, so that only two engines exist at a time."""
    args = args.changed(optimization_level=2)
    variants, rounds = args.build(VariantOptions).variants, args.build(RoundOptions)
    workloads = args.build(WorkloadOptions).workloads
    with CompiledLLM.from_engine_args(args) as default:
        base, vocab_size = contenders.engine(default), contenders.vocab_size(default)
        skipped = [name for name in variants if _changes_nothing(default, name)]
        if not (variants := [name for name in dict.fromkeys(variants) if name not in skipped]):
            raise ValueError(
                f"nothing is left to time: {', '.join(skipped)} would change nothing in this model"
            )
        base_times: dict[str, list[float]] = {workload: [] for workload in workloads}
        others: list[Row] = []
        for name in variants:
            with _variant(name, args, default) as contender:
                warm_up([base, contender], vocab_size)
                timed = time_rounds({"O2": base, name: contender}, workloads, rounds.rounds, vocab_size)
            for workload, times in timed.items():
                base_times[workload] += times["O2"]
                others.append(summarise(workload, times)[1])
        facts = {**facts_of(default.config), "skipped": skipped}
    rows = []
    for workload, seconds in base_times.items():
        rows += summarise(workload, {"O2": seconds}) + [row for row in others if row.workload == workload]
    print_report({**facts, "rows": rows}, rounds.json, rows=ROW_COLUMNS)


def _changes_nothing(llm: CompiledLLM, variant: str) -> bool:
    if (name := PASS_VARIANTS.get(variant)) is None:
        return False
    enabled = getattr(llm.config.compilation_config.pass_config, name)
    return not enabled or llm.compile_report().pass_matches.get(name) == 0


@contextlib.contextmanager
def _variant(name: str, args: BenchArgs, default: CompiledLLM) -> Iterator[Contender]:
    if name == "sampling":
        yield contenders.engine(default, temperature=0.8, top_p=0.95)
    elif name == "busy_core":
        yield contenders.beside_a_busy_core(contenders.engine(default))
    else:
        with CompiledLLM.from_engine_args(args.changed(**ENGINE_VARIANTS[name])) as llm:
            yield contenders.engine(llm)
