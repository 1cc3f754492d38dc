from types import SimpleNamespace

import pytest

from kv import sizing
from kv.layout import CacheLayout
from kv.sizing import count_blocks, host_memory_available
from model_executor.config import CacheConfig

LAYOUT = CacheLayout(
    num_layers=5, num_kv_heads=1, head_dim=5, block_size=10, dtype="float16", heads_first=False
)


@pytest.mark.parametrize(
    ("options", "budget", "expected"),
    [
        ({}, 7999, 7),
        ({}, 10**9, 50),
        ({"kv_cache_memory_bytes": 99_500}, 0, 99),
        ({"kv_cache_memory_bytes": 99_500, "num_gpu_blocks_override": 3}, 0, 3),
    ],
)
def test_count_blocks(options, budget, expected):
    assert count_blocks(CacheConfig(**options), LAYOUT, budget, most_useful_blocks=50) == expected


def test_no_room_for_a_block_names_the_setting():
    with pytest.raises(ValueError, match="gpu_memory_utilization"):
        count_blocks(CacheConfig(), LAYOUT, -5, 50)
    with pytest.raises(ValueError, match=r"kv_cache_memory_bytes=999 .* at least 1000"):
        count_blocks(CacheConfig(kv_cache_memory_bytes=999), LAYOUT, 10**9, 50)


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
