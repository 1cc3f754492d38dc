"""Makes the ranks look like one runner to the engine."""

import contextlib
import dataclasses
import itertools
import logging
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from compilation.report import CompileReport
from compiled_llm.executor.group import CHANGE, QUESTION, STEP, RankGroup, Refusal
from compiled_llm.executor.interface import Executor
from compiled_llm.executor.rank import Started
from kv.host_share import pools_on_host
from model_executor.config import RunnerConfig
from model_executor.step import Adapter, Step, StepResult

logger = logging.getLogger(__name__)


def _forward(group: RankGroup, refusal: Refusal, path: str, *arguments: Any) -> list[Any]:
    return group.call(refusal, "call", path, arguments).result()


@dataclasses.dataclass(frozen=True)
class _Submitted:
    answers: Callable[[], Future[list[Any]]]

    def result(self) -> StepResult:
        """Every rank samples the same tokens, and rank 0 reports them."""
        return self.answers().result()[0]


class RanksProfiler:
    """Each rank writes a trace of its own. The engine's side of a step is in none of them."""

    def __init__(self, group: RankGroup) -> None:
        self._group = group
        self._started = False

    @property
    def running(self) -> bool:
        return self._started and self._group.end is None

    def label(self, name: str) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def start(self, folder: Path) -> None:
        # Apart, since a folder that only one machine cannot write to must start no rank's recording.
        _forward(self._group, QUESTION, "profiler.check", folder.absolute())
        _forward(self._group, CHANGE, "profiler.start", folder.absolute())
        self._started = True

    def stop(self) -> Path:
        """Returns rank 0's trace."""
        self._started = False
        return _forward(self._group, CHANGE, "profiler.stop")[0]


class RanksRunner:
    def __init__(self, config: RunnerConfig, executor: Executor) -> None:
        self._group = group = RankGroup(executor)
        # For an engine that is dropped without being closed.
        weakref.finalize(self, group.close)
        try:
            store = group.call(None, "listen", group.places).result()[0]
            arguments = config, group.places, store, logger.getEffectiveLevel(), pools_on_host()
            ranks: list[Started] = group.call(None, "start", *arguments).result()
        except BaseException:
            group.close()
            raise
        # A block has the same number on every rank, so the smallest pool decides.
        self.pools = [min(sizes) for sizes in zip(*(rank.pools for rank in ranks), strict=True)]
        self.vocab_size, self.overlaps = ranks[0].vocab_size, ranks[0].overlaps
        self.profiler = RanksProfiler(group)
        self._step_numbers = itertools.count()

    @property
    def failure(self) -> str | None:
        """Why no step can run any more. It is set within seconds of a rank's death, also while idle."""
        return self._group.end

    def submit(self, step: Step) -> _Submitted:
        group = self._group
        if not self.overlaps:
            answers = group.call(STEP, "run", step)
            return _Submitted(lambda: answers)
        number = next(self._step_numbers)
        group.call(STEP, "submit", number, step).result()
        return _Submitted(lambda: group.call(STEP, "result", number))

    def compile_report(self) -> CompileReport:
        """Rank 0's, but what any rank compiled counts: one builds the code, and the others load it."""
        reports: list[CompileReport] = _forward(self._group, QUESTION, "compile_report")
        return dataclasses.replace(
            reports[0],
            cache_hit=all(report.cache_hit for report in reports),
            cache_miss_reason=next(filter(None, (report.cache_miss_reason for report in reports)), None),
            cache_stored=all(report.cache_stored for report in reports),
            compilations=sum(report.compilations for report in reports),
        )

    def weight_bytes(self) -> list[int]:
        """Of each rank."""
        return self._group.call(QUESTION, "weight_bytes").result()

    def update_weights(self, tensors: Mapping[str, Any]) -> list[str]:
        """Each rank is sent the whole tensors, and keeps its part."""
        sent = {name: _sendable(name, tensor) for name, tensor in tensors.items()}
        return _missing(_forward(self._group, CHANGE, "update_weights", sent))

    def reload_weights(self, path: str | None) -> None:
        _forward(self._group, CHANGE, "reload_weights", path)

    def sleep(self, level: int) -> None:
        _forward(self._group, CHANGE, "sleep", level)

    def wake_up(self) -> list[str]:
        return _missing(_forward(self._group, CHANGE, "wake_up"))

    def check_adapter(self, adapter: Adapter, keep: list[Adapter]) -> None:
        _forward(self._group, QUESTION, "check_adapter", adapter, keep)

    def close(self) -> None:
        self._group.close()


def _missing(by_rank: list[list[str]]) -> list[str]:
    """One machine may fail to read weights that the others have."""
    return list(dict.fromkeys(itertools.chain(*by_rank)))


def _sendable(name: str, value: Any) -> Any:
    import torch

    dense = isinstance(value, torch.Tensor) and not value.is_meta and value.layout == torch.strided
    if not dense or hasattr(value, "full_tensor"):
        raise ValueError(f"{name} must be a whole dense torch.Tensor with data; got a {type(value).__name__}")
    tensor = value.detach().cpu()
    # A view would be pickled with all of its storage.
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()
