"""The least time in which this machine could run a workload, from its bandwidth and arithmetic peak."""

import collections
import ctypes
import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from compilation.cache.store import CompileCache
from compilation.native.build import load_library
from compiled_llm.explain import machine
from model_executor.formats.base import Matrix
from model_executor.formats.bfloats import BFloatMatrix
from model_executor.kernels.cpu import processor
from model_executor.layers.attention import CachedAttention, PagedAttention
from model_executor.layers.context import state_layout
from model_executor.layers.experts import Experts
from model_executor.layers.linear import Linear
from model_executor.layers.recurrent import Scan
from model_executor.loader.memory import HugePageAllocator
from model_executor.models.base import CausalLM

# A GPU multiplies int8 at twice the rate of fp16.
_GPU_INT8_GAIN = 2
# Not a power of two: streams that lie such a distance apart slow each other, and the peak would come out low.
_LARGEST_BUFFER = 10**9
_LEAST_BYTES_A_THREAD = 1 << 15
_FMA_STEPS = 2_000_000
# Streams side by side, and bytes fetched ahead. Which is the fastest differs between processors.
_READ_PATTERNS = list(itertools.product((1, 2, 4, 8, 16), (0, 512, 2048)))


@dataclass(frozen=True)
class Work:
    bytes: float = 0
    flops: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(self.bytes + other.bytes, self.flops + other.flops)


def weight_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


class _AttentionCost(NamedTuple):
    span: int
    of_one_key: Work

    def work(self, positions: range) -> Work:
        keys = sum(min(at + 1, self.span or positions.stop) for at in positions)
        return Work(keys * self.of_one_key.bytes, keys * self.of_one_key.flops)


def _attention_costs(model: nn.Module) -> list[_AttentionCost]:
    costs, entry_bytes = [], 0.0
    for layer in model.modules():
        if isinstance(layer, PagedAttention):  # Another kind reads the cache of one before it.
            entry_bytes = sum(part.nbytes for part in layer.state.tensors) / (layer.state.block_size or 1)
        if isinstance(layer, CachedAttention):
            (heads, size), (_, window, _, chunk) = layer.query_heads, layer.options
            costs.append(
                _AttentionCost(window or chunk, Work(entry_bytes, 2 * heads * (size + layer.value_dim)))
            )
    return costs


class ModelCosts:
    """Counts only what no engine could leave out: the matmuls, attention, scans, and what they read."""

    def __init__(self, model: CausalLM) -> None:
        self._spec = spec = model.spec
        states = state_layout(model).layers
        self._slot_bytes = sum(part.nbytes for each in states if not each.block_size for part in each.tensors)
        self._attention = _attention_costs(model)
        self._layers = len(model.layers) if spec.is_recurrent else len(spec.layers)  # type: ignore[arg-type]
        self.step_bytes = 0.0
        # A scan adds to each element of its state, and reads it for the query.
        self._body_flops = float(
            sum(part.state.tensors[0].nbytes for part in model.modules() if isinstance(part, Scan))
        )
        matrices = [part for part in model.modules() if isinstance(part, Matrix) and part.rounds_inputs]
        # Of the narrowest rows that any matmul takes, which decide the fastest instruction that fits.
        self.input_bits = min((16 if isinstance(each, BFloatMatrix) else 8 for each in matrices), default=32)
        for layer in model.modules():
            if isinstance(layer, Linear):
                used, weights = 1.0, layer.in_features * layer.out_features
            elif isinstance(layer, Experts):
                count, hidden, inner = layer.sizes
                used, weights = layer.routing[0] / count, 3 * count * hidden * inner
            else:
                continue
            self.step_bytes += used * weight_bytes(layer)
            self._body_flops += 0 if layer is model.lm_head else 2 * used * weights
        self._head_flops = 2 * spec.vocab_size * spec.hidden_size

    def request(self, prompt: int, output: int) -> tuple[Work, Work]:
        """Its prefill and its decoding, without the reading of the weights."""
        spec, layers = self._spec, self._layers
        # Of the last layer, a row that is not sampled needs only its keys and values.
        keys_and_values = 4 * spec.hidden_size * spec.num_kv_heads * spec.head_dim
        unsampled = self._body_flops * (layers - 1) / layers + keys_and_values
        sampled = self._body_flops + self._head_flops
        prefill = sum((each.work(range(prompt)) for each in self._attention[:-1]), Work())
        decode = sum((each.work(range(prompt, prompt + output - 1)) for each in self._attention), Work())
        return (
            Work(0, (prompt - 1) * unsampled + sampled + prefill.flops),
            decode + Work((output - 1) * self._slot_bytes, (output - 1) * sampled),
        )


def least_seconds(costs: ModelCosts, lengths: Sequence[tuple[int, int]], peak: Work) -> float:
    """`peak` is the work of a second. No schedule beats the total, or the slowest request run alone."""

    def seconds(work: Work, steps: int) -> float:
        return max((work.bytes + steps * costs.step_bytes) / peak.bytes, work.flops / peak.flops)

    total, alone = Work(), 0.0
    for prompt, output in lengths:
        prefill, decode = costs.request(prompt, output)
        total += prefill + decode
        alone = max(alone, seconds(prefill, 1) + seconds(decode, output - 1))
    return max(alone, seconds(total, max(output for _, output in lengths)))


class PeakMeter:
    """Measures the machine at the start and after each round, since a shared one drifts."""

    def __init__(self, device: str, costs: ModelCosts, cache: CompileCache) -> None:
        self._costs = costs
        self._measured: list[Work] = []
        self._summed_rates: dict[tuple[int, int], float] = collections.defaultdict(float)
        self._device, self._gain = device, _GPU_INT8_GAIN if costs.input_bits == 8 else 1
        # As large as the weights, so that the processor's cache helps it as much as it helps a step.
        least = _LEAST_BYTES_A_THREAD * torch.get_num_threads()
        self._bytes = int(min(max(costs.step_bytes, least), _LARGEST_BUFFER))
        if device == "cpu":
            sources = [Path(__file__).with_suffix(".cpp"), *Path(processor.__file__).parent.glob("*.h")]
            variants = (
                processor.quantized_variants()
                if costs.input_bits == 8
                else processor.bfloat_variants(costs.input_bits == 16)
            )
            defines = [
                f"-DVECTOR_LANES={processor.vector_lanes()}",
                f"-DINPUT_BITS={costs.input_bits}",
                *variants[0].defines,
            ]
            self._library = load_library("limits", sorted(sources), cache, defines=defines)
            self._library.read_memory.restype = self._library.multiply_and_add.restype = ctypes.c_int64

    def measure(self) -> None:
        if self._device == "cpu":
            now = Work(self._bandwidth(), self._fma_rate())
        else:
            now = Work(machine.read_bandwidth(self._device), self._gain * machine.matmul_rate(self._device))
        self._measured.append(now)

    @property
    def peak(self) -> Work:
        """The best of all, since a low peak would flatter us."""
        return _best(self._measured)

    def peaks_of_rounds(self) -> list[Work]:
        """The better of the measurements on either side of each."""
        return list(map(_best, itertools.pairwise(self._measured)))

    def bare_seconds(self, lengths: Sequence[tuple[int, int]]) -> float:
        """The limit at the rates that the loops keep up over all the work of these requests. For CPU."""
        least_at = functools.partial(least_seconds, self._costs, lengths)
        pattern = max(self._summed_rates, key=self._summed_rates.__getitem__)
        bandwidth = _rate(functools.partial(self._reader(), *pattern), least_at(Work(1, math.inf)))
        return least_at(Work(bandwidth, _rate(self._multiply, least_at(Work(math.inf, 1)))))

    def _bandwidth(self) -> float:
        read = self._reader()
        rates = {pattern: _rate(functools.partial(read, *pattern)) for pattern in _READ_PATTERNS}
        for pattern, rate in rates.items():
            self._summed_rates[pattern] += rate
        return max(rates.values())

    def _reader(self) -> Callable[[int, int], int]:
        buffer = HugePageAllocator()([self._bytes], torch.uint8).fill_(1)
        return lambda *pattern: self._library.read_memory(
            ctypes.c_void_p(buffer.data_ptr()), ctypes.c_int64(self._bytes), torch.get_num_threads(), *pattern
        )

    def _fma_rate(self) -> float:
        return max(_rate(self._multiply) for _ in range(8))

    def _multiply(self) -> int:
        return self._library.multiply_and_add(ctypes.c_int64(_FMA_STEPS), torch.get_num_threads())


def _best(peaks: Sequence[Work]) -> Work:
    return Work(max(each.bytes for each in peaks), max(each.flops for each in peaks))


def _rate(run: Callable[[], int], total: float = 1) -> float:
    """`run` returns how much it did, and is repeated until that comes to `total`."""
    start, done = time.perf_counter(), 0
    while done < total:
        done += run()
    return done / (time.perf_counter() - start)
