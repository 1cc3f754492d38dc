import pytest
import torch

from compilation.cache.store import CompileCache
from compilation.config import CompilationConfig
from compilation.graphs.one_off import OneOffLists
from compilation.ops import find_kernel, reference
from model_executor.kernels import cpu

pytestmark = pytest.mark.compiles

WIDTH = 1024


@pytest.fixture(autouse=True, scope="module")
def kernels(cache_root):
    cpu.load(CompileCache(CompilationConfig(cache_dir=str(cache_root))))


def layers(norm, x):
    for _ in range(6):
        x = norm(norm(x, torch.ones(WIDTH), 0.1).sin(), torch.ones(WIDTH), 0.1)
    return x


def test_kernels_and_other_ops_run_in_order_and_the_pool_stays_small():
    lists, norm = OneOffLists(), find_kernel("rms_norm", "cpu")
    for rows in [*range(250, 270), 3, 100, 260]:
        x = torch.randn(rows, WIDTH)
        actual = lists.run(lambda x=x: layers(norm, x), rows)
        torch.testing.assert_close(actual, layers(reference.rms_norm, x))
    assert sum(lists._backend.pool._sizes) < 8 * 270 * WIDTH * 4


def test_a_profilers_label_is_not_recorded():
    x, norm = torch.randn(3, WIDTH), find_kernel("rms_norm", "cpu")

    def labelled():
        with torch.profiler.record_function("layers"):
            return layers(norm, x)

    torch.testing.assert_close(OneOffLists().run(labelled, 3), layers(reference.rms_norm, x))
