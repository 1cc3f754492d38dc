"""RoPE fuses with the cache write in each of its layouts."""

import pytest
import torch

from compilation import torch_internals
from compilation.ops import OpSet
from compilation.passes import PassContext
from compilation.passes.fusions import FuseQKNormRopeKVCache, FuseRopeKVCache
from tests.support.kernel_cases import Target, cache_write_inputs, merged_projection, rotary_inputs

HEAD = 12


def traced(ops, layout, rotary_size, norms, change=None):
    """The graph of one layer, and its inputs. The last two are the caches."""
    target, rotate, norm = Target("reference"), ops.layer_op("rotary_embedding"), ops.layer_op("rms_norm")

    def layer(query, key, value, positions, cos_sin, gain, slots, keys, values):
        if norms:
            query, key = norm(query, gain, 0.1), norm(key, gain, 0.1)
        query, key = rotate(query, positions, cos_sin, *layout), rotate(key, positions, cos_sin, *layout)
        ops.kernel("write_kv_cache")(key, value, keys, values, slots)
        return (query,)

    caches, _, slots = cache_write_inputs(target, 5, 2, HEAD, 4, value_size=8)
    heads = merged_projection(target, 5, 4, 2, HEAD, value_size=8)
    inputs = [*heads, *rotary_inputs(target, 5, rotary_size), torch.rand(HEAD), slots, *caches]
    if change:
        inputs[change[0]] = change[1](inputs[change[0]])
    mode = torch_internals.new_fake_mode()
    return torch_internals.to_aten(
        layer, [mode.from_tensor(x, static_shapes=True) for x in inputs], mode
    ), inputs


def results(module, inputs):
    copies = [x.clone() for x in inputs]
    return [*module(*copies), *copies[-2:]]


@pytest.mark.parametrize(
    ("interleaved", "offset", "rotary_size", "norms", "custom_ops"),
    [
        (False, 0, 4, False, []),
        (False, 8, 4, True, []),
        (False, 1, 6, False, []),
        (True, 0, 12, False, []),
        (True, 0, 6, True, []),
        (True, 4, 8, False, []),
        (True, 2, 4, False, []),
        (True, 0, 12, False, ["rotary_embedding"]),
        (False, 8, 4, True, ["rotary_embedding"]),
        (True, 2, 4, False, ["rotary_embedding"]),
    ],
    ids=str,
)
def test_each_layout_fuses(interleaved, offset, rotary_size, norms, custom_ops):
    ops = OpSet(custom_ops=custom_ops)
    module, inputs = traced(ops, (interleaved, offset), rotary_size, norms)
    expected = results(module, inputs)
    fusion = FuseQKNormRopeKVCache() if norms else FuseRopeKVCache()
    assert fusion.apply(module, PassContext(ops, torch.device("cpu"), torch.float32)) == 1
    module.recompile()
    torch.testing.assert_close(results(module, inputs), expected, rtol=0, atol=0)


def with_gaps(x):
    return torch.stack([x, x], -1)[..., 0]


@pytest.mark.parametrize(
    "change",
    [(3, with_gaps), (3, torch.Tensor.int), (4, with_gaps), (5, with_gaps)],
    ids=["positions", "int32 positions", "cos_sin", "gain"],
)
def test_what_the_kernels_cannot_read_is_left_alone(change):
    module, _ = traced(OpSet(), (), HEAD, True, change)
    assert not FuseQKNormRopeKVCache().apply(module, PassContext(OpSet(), torch.device("cpu"), torch.float32))


@pytest.mark.parametrize(("norms", "count"), [(True, 2), (False, 0)])
def test_the_usual_layout_pays_for_tracing_no_other(norms, count):
    module, _ = traced(OpSet(), (), HEAD, norms)
    patterns = FuseQKNormRopeKVCache().patterns(PassContext(OpSet(), torch.device("cpu"), torch.float32))
    assert sum(pattern.may_occur(module.graph) for pattern in patterns) == count
