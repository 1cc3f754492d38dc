"""Inputs on which each `add_lora` kernel must equal its reference.

    TRITON_INTERPRET=0 python -m tests.support.lora_cases 80

builds the Triton kernels for that GPU, as `tests.support.triton_builds` does for the others.
"""

import json
import sys
from dataclasses import dataclass

import torch

from compilation.ops import lora as ops
from tests.support.kernel_cases import Target, assert_matches


@dataclass(frozen=True)
class Case:
    tokens: int
    depth: int
    widths: tuple[int, ...]
    # Of each slot's sources. One more slot is never used.
    ranks: tuple[tuple[int, ...], ...]

    def __str__(self):
        return f"{self.tokens}x{self.depth}x{'+'.join(map(str, self.widths))}"

    def inputs(self, target):
        """The op's arguments, and its result by plain matmuls. What a kernel must not use holds NaN."""
        torch.manual_seed(0)
        count, sources = len(self.ranks) + 1, len(self.widths)
        blocks = ops.count_panels(max(map(max, self.ranks)))
        x = target.randn(self.tokens, self.depth + 16)[:, 16:]
        base = target.randn(self.tokens, sum(self.widths) + 16)[:, 16:]
        slots = target.tensor(
            [(row * row + row // 3) % count - 1 for row in range(1, self.tokens + 9)], torch.int32
        )
        x[slots[: self.tokens] < 0] = torch.nan
        down = x.new_full((count, sources, blocks, self.depth, 16), torch.nan)
        up = x.new_full((count, sum(map(ops.count_panels, self.widths)), blocks * 16, 16), torch.nan)
        expected = base.double().clone()
        for slot, ranks in enumerate(self.ranks):
            rows, panel = slots[: self.tokens] == slot, 0
            for source, (rank, part) in enumerate(zip(ranks, expected.split(self.widths, 1), strict=True)):
                first = target.randn(rank, self.depth) * self.depth**-0.5
                second = target.randn(part.shape[1], rank) * (rank + 1) ** -0.5 / 2
                part[rows] += x[rows].double() @ first.double().T @ second.double().T
                if rank:
                    packed = ops.pack_up(second)
                    down[slot, source, : ops.count_panels(rank)] = ops.pack_down(first)
                    up[slot, panel : panel + len(packed), : packed.shape[1]] = packed
                panel += ops.count_panels(part.shape[1])
        ranks = target.tensor([*self.ranks, [2**30] * sources], torch.int32)
        return (base, x, slots, ranks, down, up, list(self.widths)), expected.to(base.dtype)

    def check(self, target):
        arguments, expected = self.inputs(target)
        actual = target.kernel("add_lora")(*arguments)
        assert_matches(actual, expected)
        assert_matches(actual, ops.add_lora(*arguments))


CASES = [
    Case(1, 72, (7,), ((1,),)),
    Case(37, 72, (144, 41, 48), ((16, 16, 16), (3, 0, 5), (0, 33, 0))),
    Case(9, 1100, (1061, 106), ((8, 20), (0, 0))),
    Case(70, 64, (64,), ((16,),)),
]


def build(arch):
    import triton
    from triton.runtime.jit import JITFunction

    from model_executor.kernels.triton import lora
    from tests.support.triton_builds import AbsentGpu, describe

    triton.runtime.driver.set_active(AbsentGpu(arch))
    kernels, run = set(), JITFunction.run
    JITFunction.run = lambda self, *args, warmup, **kwargs: kernels.add(
        run(self, *args, warmup=True, **kwargs)
    )
    for dtype in (torch.bfloat16, torch.float32):
        for tokens in (1, 16, 33):
            arguments, _ = Case(tokens, 4096, (4096, 1024, 1024), ((64, 64, 64),)).inputs(
                Target("", dtype=dtype)
            )
            lora.add_lora(*arguments)
    return [describe(kernel) for kernel in kernels]


if __name__ == "__main__":
    print(json.dumps(build(int(sys.argv[1]))))
