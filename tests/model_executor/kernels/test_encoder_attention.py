import itertools

import pytest
import torch

import model_executor.kernels.triton  # noqa: F401
from compilation.ops import find_kernel
from model_executor.kernels import cpu
from tests.support.cpu_builds import BUILDS, in_use


@pytest.fixture(
    scope="module",
    params=[
        *(
            pytest.param(*each.values, id=each.id, marks=[*each.marks, pytest.mark.compiles])
            for each in BUILDS
        ),
        "triton",
    ],
)
def backend(request, cache_root):
    if request.param == "triton":
        yield "triton"
        return
    with in_use(request.param, cache_root) as load:
        load(cpu.load_encoder)
        yield "cpu"


@pytest.mark.parametrize(
    ("lengths", "kv_heads", "size", "window", "reach"),
    [([1, 17, 0, 140], 2, 32, 0, 0), ([270, 3], 1, 21, 9, 0), ([70, 33], 2, 64, 0, 20)],
)
def test_it_matches_the_reference(backend, lengths, kv_heads, size, window, reach):
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    generator, tokens = torch.Generator().manual_seed(0), sum(lengths)
    # Parts of one projection, with rows of padding that no token may read.
    merged = 2 * torch.randn(tokens + 3, 2 + 2 * kv_heads, size, generator=generator).to(device)
    merged[tokens:] = torch.nan
    bias = torch.randn(2, 2 * reach + 1, generator=generator).to(device) if reach else None
    starts = torch.tensor([0, *itertools.accumulate(lengths), tokens], dtype=torch.int32, device=device)
    actual, expected = (merged.new_empty(tokens + 3, 2, size) for _ in range(2))
    for name, out in ((backend, actual), ("reference", expected)):
        find_kernel("encoder_attention", name)(
            *merged.split([2, kv_heads, kv_heads], 1), bias, starts, out, 0.2, window
        )
    torch.testing.assert_close(actual[:tokens], expected[:tokens], atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("window", [0, 300])
def test_the_size_of_the_cpus_tasks_changes_no_bit(backend, window):
    """A long sequence has larger tasks when other sequences give the threads enough to do."""
    if backend != "cpu":
        pytest.skip("only the CPU promises that")
    merged, results = torch.randn(1100, 3, 8, generator=torch.Generator().manual_seed(0)), []
    for copies in (1, 4 * torch.get_num_threads()):
        starts, out = torch.arange(copies + 1, dtype=torch.int32) * 1100, torch.empty(copies * 1100, 1, 8)
        heads = merged.repeat(copies, 1, 1).split(1, 1)
        find_kernel("encoder_attention", "cpu")(*heads, None, starts, out, 0.2, window)
        results.append(out[:1100])
    assert torch.equal(*results)
