import mmap
import os
from pathlib import Path

import pytest
import torch

from model_executor.loader.memory import HugePageAllocator
from model_executor.platforms import numa


def test_only_the_nodes_of_usable_cores_count(tmp_path, monkeypatch):
    for core in range(6):
        (tmp_path / f"sys/devices/system/cpu/cpu{core}/node{core // 2}").mkdir(parents=True)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 5}, raising=False)
    assert numa.nodes_in_use(tmp_path) == {0, 2}


@pytest.mark.skipif(not Path("/proc/self/numa_maps").exists(), reason="this kernel has no NUMA")
@pytest.mark.parametrize(("nodes", "is_spread"), [({0}, False), ({0, 1}, True)])
def test_weights_are_spread_over_several_nodes_or_the_user_is_told(monkeypatch, caplog, nodes, is_spread):
    def count():
        return Path("/proc/self/numa_maps").read_text().count(" interleave:")

    monkeypatch.setattr(numa, "nodes_in_use", lambda: nodes)
    before, weight = count(), HugePageAllocator()([mmap.PAGESIZE], torch.uint8)
    assert (count() > before or "not permitted" in caplog.text) == is_spread
    assert not weight.any()
