"""Takes the stages of compilation away, one after another, until the steps that failed pass."""

import bisect
import contextlib
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from compilation.config import ATTENTION_OP, CompilationConfig, CompilationMode, PassConfig
from compilation.options import options_of
from compilation.passes.selection import select_passes
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.plugins import load_plugins
from compiled_llm.verify.cases import Case, Text
from compiled_llm.verify.comparison import Comparison
from compiled_llm.verify.kernels import ReferenceKernels
from compiled_llm.verify.report import Culprit, StepCheck
from compiled_llm.verify.trials import Changes, Trial, as_flags, trial

logger = logging.getLogger(__name__)

_INCURABLE = "steps fail even with nothing compiled, so the model's results may depend on how it is batched"


def worst_first(cases: Sequence[Case], steps: Sequence[StepCheck]) -> list[Case]:
    """The cases that failed. One that barely fails might pass by chance once anything is changed."""

    def excess(step: StepCheck) -> float:
        return math.inf if math.isnan(step.error) else step.error / step.limit

    ranked = sorted(zip(cases, steps, strict=True), key=lambda pair: -excess(pair[1]))
    return [case for case, step in ranked if not step.passed]


def fails_without_graphs(comparison: Comparison, cases: Sequence[Case]) -> Case | None:
    return next((case for case in cases if not comparison.check(case, graphs=False).passed), None)


class Suspect(NamedTuple):
    stage: str
    name: str
    # What turns it off.
    changes: Changes


@dataclass(frozen=True)
class Bisection:
    comparison: Comparison
    config: CompilationConfig
    args: EngineArgs
    texts: Sequence[Text]
    # What is turned off already, for faults that were found before.
    changes: Changes = field(default_factory=dict)

    def find_culprit(self, cases: Sequence[Case], failed: Sequence[Case]) -> Culprit:
        """Turns suspects off until every step passes. Only then are they named."""
        search, suspects = self, list[Suspect]()
        with contextlib.ExitStack() as stack:
            while failed:
                ungraphed = fails_without_graphs(search.comparison, failed)
                suspect = search.blame_code(ungraphed) if ungraphed else search.blame_graphs(failed)
                changes = {**search.changes, **suspect.changes}
                if changes == search.changes:
                    raise ValueError(_INCURABLE)
                logger.info("Verifying again with %s", self._flag(changes))
                stack.close()
                comparison, config = stack.enter_context(self._trial(changes))
                # Nothing spoke against tracing, but that all else was ruled out.
                if suspect.stage == "tracing" and ungraphed and fails_without_graphs(comparison, [ungraphed]):
                    raise ValueError(_INCURABLE)
                search = replace(self, comparison=comparison, config=config, changes=changes)
                failed = worst_first(cases, [comparison.check(case) for case in cases])
                suspects.append(suspect)
        first, *others = suspects
        names = tuple(f"{other.stage} {other.name}" for other in others)
        return Culprit(first.stage, first.name, self._flag(search.changes), names)

    def blame_graphs(self, failed: Sequence[Case]) -> Suspect:
        """For steps that pass without their graphs."""
        buckets = {bucket for case in failed if (bucket := self.comparison.runner.bucket_for(case.step()))}
        names = ", ".join(f"{bucket.kind} {bucket.size}" for bucket in sorted(buckets))
        return Suspect("graph replay", f"of {names}", {"cudagraph_mode": "NONE"})

    def blame_code(self, case: Case) -> Suspect:
        """For a step that fails without a graph too. What is ruled out stays off, so faults cannot mix."""
        if kernels := self._blame_kernels(case):
            return kernels
        config = self.config
        # Otherwise the backend would decide them, and with them which passes match.
        eager = {"backend": "eager", "custom_ops": config.custom_ops}
        if config.backend != "eager" and not self._fails_with(eager, case):
            return Suspect("compiler", config.backend, eager)
        passes = select_passes(config) if config.mode is CompilationMode.VLLM_COMPILE else []
        names = [graph_pass.name for graph_pass in passes]
        # With all of them it is known to fail.
        needed = bisect.bisect_left(
            range(len(names)),
            True,
            key=lambda n: self._fails_with(eager | self._without(names, names[n:]), case),
        )
        if needed:
            return Suspect("pass", names[needed - 1], self._without(names, [names[needed - 1]]))
        return Suspect("tracing", "of the model", {"mode": 0})

    def _blame_kernels(self, case: Case) -> Suspect | None:
        def passes(references: ReferenceKernels) -> bool:
            # Dynamo will not run under an interceptor. Mode 1 has no passes, so eager calls the same kernels.
            guarded = self.config.mode is CompilationMode.STOCK_TORCH_COMPILE
            with (
                torch.compiler.set_stance("force_eager") if guarded else contextlib.nullcontext(),
                references,
            ):
                return self.comparison.check(case, graphs=False).passed

        logger.info("Swapping each kernel for its reference.")
        everything = ReferenceKernels()
        if not passes(everything):
            return None
        wrong = [name for name in everything.swapped if not passes(ReferenceKernels(kept=[name]))]
        if not wrong and self.config.mode is not CompilationMode.STOCK_TORCH_COMPILE:
            wrong = list(everything.swapped)  # each is within the limit, but not their sum
        changes = {
            "attention_backend" if ATTENTION_OP.endswith(f"::{name}") else "kernel_backend": "reference"
            for name in wrong
        }
        names = ", ".join(f"{name}.{everything.swapped[name]}" for name in wrong)
        return Suspect("kernel", names, changes) if wrong else None

    def _fails_with(self, changes: Changes, case: Case) -> bool:
        logger.info("Trying %s", as_flags(changes))
        changes = {**changes, "cudagraph_mode": "NONE"}
        guarded = self.config.mode is CompilationMode.STOCK_TORCH_COMPILE
        with (
            self._trial(changes) as (comparison, _),
            contextlib.nullcontext() if guarded else ReferenceKernels(),
        ):
            return not comparison.check(case).passed

    def _trial(self, changes: Changes) -> contextlib.AbstractContextManager[Trial]:
        block_size = self.comparison.runner.context.kv_format.block_size
        return trial(self.args, {**self.changes, **changes}, self.texts, block_size)

    def _without(self, names: Sequence[str], dropped: Sequence[str]) -> dict[str, Any]:
        """`names` are those of all passes, in order."""
        users = [name for name in names if name not in options_of(PassConfig)]
        custom = dict(zip(users, self.config.custom_passes, strict=True))
        changes: dict[str, Any] = {name: False for name in dropped if name not in custom}
        if custom.keys() & dropped:
            changes["custom_passes"] = [path for name, path in custom.items() if name not in dropped]
        return changes

    def _flag(self, changes: Changes) -> str:
        if switch := self._plugin_switch(changes):
            rest = {name: value for name, value in changes.items() if name != "custom_passes"}
            return f"{switch} {as_flags(rest)}".strip()
        return as_flags(changes)

    def _plugin_switch(self, changes: Changes) -> str | None:
        """No flag removes a pass that a plugin adds."""
        dropped = set(self.config.custom_passes) - set(
            changes.get("custom_passes", self.config.custom_passes)
        )
        if dropped <= set(self.args.explicit_settings()["custom_passes"]):
            return None
        sources = self.args.resolve().source("custom_passes").split(", ")
        others = [plugin.name for plugin in load_plugins() if f"plugin {plugin.name}" not in sources]
        return f"COMPILED_LLM_PLUGINS={','.join(others)}"
