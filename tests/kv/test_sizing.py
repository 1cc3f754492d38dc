from types import SimpleNamespace

import pytest

from kv import sizing
from kv.layout import StateLayout
from kv.sizing import host_memory_available, size_pools
from kv.specs import KeyValueFormat, Reach, StateSpec, TensorSpec

# A block of 10 tokens takes 1,000 bytes, and a sequence's recurrent state 400.
PAGED = (KeyValueFormat(10, "float16", heads_first=False).spec(1, 5),) * 5
WINDOWED, WIDER_WINDOWED = (
    (KeyValueFormat(10, "float16", heads_first=False).spec(heads, 5, reach=Reach(8)),) * 5 for heads in (1, 2)
)
RECURRENT = (StateSpec((TensorSpec((100,)),)),)


def count_blocks(layers, budget, requested=None, num_blocks=None):
    """For 5 sequences of 100 tokens."""
    return [
        pool.num_blocks for pool in size_pools(StateLayout(layers), budget, 5, 100, requested, num_blocks)
    ]


@pytest.mark.parametrize(
    ("layers", "arguments", "expected"),
    [
        (PAGED, [7999], [7]),
        (PAGED, [10**9], [50]),
        (PAGED, [0, 99_500], [99]),
        (PAGED, [0, 99_500, 3], [3]),
        (PAGED, [-5, None, 3], [3]),
        (PAGED + RECURRENT, [7999], [4, 9]),
        (PAGED + RECURRENT, [2000], [1, 2]),
        (PAGED + RECURRENT, [1400], [1, 1]),
        (RECURRENT, [1700], [4]),
        (RECURRENT, [10**9], [20]),
        (PAGED + WINDOWED, [7999], [6]),
        (PAGED + WINDOWED, [0, None, 3], [6]),
        (PAGED + WIDER_WINDOWED, [16_000], [8, 4]),
        (PAGED + WIDER_WINDOWED, [36_000], [12, 12]),
        (PAGED + WIDER_WINDOWED, [10**9], [50, 20]),
    ],
)
def test_the_pools_fit_the_budget(layers, arguments, expected):
    assert count_blocks(layers, *arguments) == expected


@pytest.mark.parametrize(("layers", "window"), [(26, 512), (34, 1024), (48, 1024), (62, 1024)])
def test_the_sizes_of_gemma_3_hold_32k_tokens_in_a_quarter_of_the_bytes(layers, window):
    spec = KeyValueFormat(16, "bfloat16", heads_first=False).spec
    layout = StateLayout(tuple(spec(4, 256, reach=Reach(window * (n % 6 < 5))) for n in range(layers)))
    without_windows = layers * 32768 * 4 * 256 * 2 * 2
    (pool,) = size_pools(layout, without_windows // 4, 256, 131072, None, None)
    assert pool.most_tokens >= 32768


def test_no_room_for_a_block_names_the_setting():
    with pytest.raises(ValueError, match="gpu_memory_utilization"):
        count_blocks(PAGED, -5)
    with pytest.raises(ValueError, match=r"kv_cache_memory_bytes=999 .* at least 1000"):
        count_blocks(PAGED, 10**9, 999)
    with pytest.raises(ValueError, match="at least 1400"):
        count_blocks(PAGED + RECURRENT, 10**9, 1399)


def v2(group, limit, usage, cached=0):
    statistics = f"anon 1\ninactive_file {cached}\n"
    return {
        f"{group}/memory.max": limit,
        f"{group}/memory.current": usage,
        f"{group}/memory.stat": statistics,
    }


def v1(group, limit, usage):
    return {f"memory/{group}/memory.limit_in_bytes": limit, f"memory/{group}/memory.usage_in_bytes": usage}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        pytest.param(None, {}, 1000, id="no cgroups"),
        pytest.param("0::/a", v2("a", "max", 5), 1000, id="no limit"),
        pytest.param("0::/", v2(".", 500, 300, cached=100), 300, id="page cache is free"),
        pytest.param("0::/a/b", v2("a", 400, 350) | v2("a/b", 300, 100), 50, id="a parent is tighter"),
        pytest.param("0::/a", v2("a", 100, 120), 0, id="over the limit"),
        pytest.param("3:cpu:/x\n2:memory:/a\n0::/", v1(".", 2**63, 9) | v1("a", 600, 100), 500, id="v1"),
        pytest.param(
            "2:memory:/docker/1/job", v1(".", 600, 100) | v1("job", 90, 10), 80, id="v1 in a container"
        ),
    ],
)
def test_host_memory_is_the_tightest_limit(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(sizing.psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    tree = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
    for name, content in (tree | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}".strip() + "\n")
    assert host_memory_available(tmp_path) == expected
