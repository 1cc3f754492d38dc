import psutil
import pytest
import torch

from kv.layout import StateLayout
from kv.specs import KeyValueFormat
from kv.tensors import allocate_state

WIDE = StateLayout((KeyValueFormat(16, "float32", True).spec(8, 128),))


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("heads_first", "key_order", "value_order"),
    [(False, (0, 1, 2, 3), (0, 1, 2, 3)), (True, (0, 2, 3, 1), (0, 2, 1, 3))],
)
def test_shape_and_order_in_memory(device, heads_first, key_order, value_order):
    layout = StateLayout((KeyValueFormat(4, "bfloat16", heads_first).spec(3, 5),) * 2)
    caches = allocate_state(layout, layout.pools(7), device)
    for keys, values in (caches[:2], caches[2:]):
        assert keys.shape == values.shape == (7, 4, 3, 5)
        assert keys.permute(key_order).is_contiguous() and values.permute(value_order).is_contiguous()
        assert (keys.dtype, keys.device.type, keys._base) == (torch.bfloat16, device, None)
    assert sum(each.untyped_storage().nbytes() for each in caches) == 7 * layout.block_bytes[0]


def test_untouched_blocks_are_zero_and_not_resident():
    before = psutil.Process().memory_info().rss
    keys, values = allocate_state(WIDE, WIDE.pools(2**31 // WIDE.block_bytes[0]), "cpu")
    keys[-1] = 1
    assert keys[-1].all() and not keys[0].any() and not values[-1].any()
    assert psutil.Process().memory_info().rss - before < 2**26


@pytest.mark.parametrize("num_blocks", [10**13, 10**30])
def test_a_cache_beyond_the_address_space_names_the_options(num_blocks):
    with pytest.raises(ValueError, match="num_gpu_blocks_override or kv_cache_memory_bytes"):
        allocate_state(WIDE, WIDE.pools(num_blocks), "cpu")
