"""The float16 cache whose exponents keep it from clipping."""

import pytest
import torch

from compilation.ops import find_kernel, reference
from compilation.ops.cache import EXPONENT_FEATURES, from_cache
from kv.layout import StateLayout
from kv.specs import KeyValueFormat
from kv.tensors import allocate_state
from model_executor.kernels import cpu
from tests.support.cpu_builds import BUILDS, in_use
from tests.support.kernel_cases import run_attention

pytestmark = pytest.mark.compiles

TOKENS, HEADS = 300, 2


@pytest.fixture(scope="module", autouse=True, params=BUILDS)
def library(request, cache_root):
    with in_use(request.param, cache_root) as load:
        load(cpu.load)
        yield


def written(backend, keys, values, block_size, scaled=True):
    """The slots that stay unused hold NaN."""
    scale_features = (EXPONENT_FEATURES * scaled, 0)
    spec = KeyValueFormat(block_size, "float16", True, scale_features).spec(*keys.shape[1:], values.shape[2])
    layout = StateLayout((spec,))
    caches = [
        x.fill_(torch.nan) for x in allocate_state(layout, layout.pools(TOKENS // block_size + 1), "cpu")
    ]
    find_kernel("write_kv_cache", backend)(keys, values, *caches, torch.arange(TOKENS))
    return caches


def attend(kernel, query, caches):
    sizes = [[list(range(len(caches[0])))], [0, len(query)], [TOKENS]]
    return run_attention(kernel, (query, *caches, *(torch.tensor(x, dtype=torch.int32) for x in sizes)))


@pytest.mark.parametrize(("head_dim", "block_size"), [(64, 16), (24, 5)])
def test_a_head_of_any_magnitude_keeps_eleven_bits(head_dim, block_size):
    torch.manual_seed(0)
    contents = (
        torch.randn(2, TOKENS, HEADS, head_dim) * torch.randint(-100, 100, (2, TOKENS, HEADS, 1)).exp2()
    )
    contents[:, 0] = 0
    ours, theirs = (written(backend, *contents, block_size) for backend in ("cpu", "reference"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    read = torch.stack(from_cache(*(cache.flatten(0, 1)[:TOKENS] for cache in ours), head_dim))
    assert ((read - contents).abs() <= contents.abs().amax(-1, keepdim=True) * 2**-11).all()


# In the last, the stored keys are as wide as the values.
@pytest.mark.parametrize(("head_dim", "value_dim", "block_size"), [(64, 64, 16), (24, 24, 5), (30, 32, 16)])
@pytest.mark.parametrize(("key_scale", "value_scale"), [(2.0**30, 1), (1, 2.0**15), (2.0**-40, 2.0**-40)])
def test_attention_applies_the_exponents(head_dim, value_dim, block_size, key_scale, value_scale):
    torch.manual_seed(0)
    query = torch.randn(9, 2 * HEADS, head_dim)
    keys, values = (torch.randn(TOKENS, HEADS, size) for size in (head_dim, value_dim))
    caches = written("cpu", keys * key_scale, values * value_scale, block_size)
    expected = attend(reference.paged_attention, query, written("reference", keys, values, block_size, False))
    for backend in ("cpu", "reference"):
        actual = attend(find_kernel("paged_attention", backend), query / key_scale, caches) / value_scale
        torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-5)


def test_ordinary_values_give_the_bits_of_a_plain_cache():
    torch.manual_seed(0)
    query, contents = torch.randn(9, HEADS, 64), torch.randn(2, TOKENS, HEADS, 64)
    kernel = find_kernel("paged_attention", "cpu")
    assert torch.equal(
        *(attend(kernel, query, written("cpu", *contents, 16, scaled)) for scaled in (True, False))
    )


def test_infinity_is_not_hidden():
    contents = torch.ones(2, TOKENS, HEADS, 64)
    contents[1, 5, 0, 3] = torch.inf
    for backend in ("cpu", "reference"):
        assert from_cache(*written(backend, *contents, 16), 64)[1][0, 5, 0, 3] == torch.inf
