import logging
import os
import subprocess
import sys

import pytest
import torch

from model_executor.runner.threads import limit_threads, usable_cores
from tests.support.marks import slow


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 16),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "max 100000\n"}, 16),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "50000 100000\n"}, 1),
        (
            {
                "proc/self/cgroup": "0::/pod/box\n",
                "sys/fs/cgroup/pod/cpu.max": "350000 100000\n",
                "sys/fs/cgroup/pod/box/cpu.max": "800000 100000\n",
            },
            3,
        ),
        (
            {
                "proc/self/cgroup": "4:memory:/\n3:cpu,cpuacct:/docker/abc\n",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000\n",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            },
            2,
        ),
    ],
)
def test_a_quota_limits_the_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    assert usable_cores(write(tmp_path, files)) == cores


@pytest.mark.parametrize(("variable", "expected"), [(None, 1), ("2", 2)])
def test_hardware_threads_of_one_core_count_once_unless_the_user_chose(
    tmp_path, monkeypatch, variable, expected
):
    files = ("physical_package_id", "core_id")
    write(
        tmp_path,
        {f"sys/devices/system/cpu/cpu{core}/topology/{name}": "0" for core in (0, 8) for name in files},
    )
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 8}, raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", variable) if variable else monkeypatch.delenv(
        "OMP_NUM_THREADS", False
    )
    counts = [2]
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    limit_threads(tmp_path)
    assert counts[-1] == expected


def test_threads_follow_a_quota(tmp_path, caplog):
    before = torch.get_num_threads()
    torch.set_num_threads(8)
    try:
        with caplog.at_level(logging.INFO, "model_executor"):
            limit_threads(write(tmp_path, {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "1 1\n"}))
        assert torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="no affinity masks here")
@pytest.mark.parametrize("count", [1, slow(2)])
def test_threads_follow_the_affinity_mask_and_are_logged(tiny_llama, count):
    import psutil

    cores = sorted(os.sched_getaffinity(0))[:count]
    if min(len(cores), psutil.cpu_count(logical=False)) < count:
        pytest.skip("too few cores")
    script = (
        f"import os; os.sched_setaffinity(0, {cores}); from compiled_llm import CompiledLLM; "
        f"CompiledLLM({tiny_llama!r}, optimization_level=0, device='cpu')"
    )
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert f"Threads: {count}, on {count} usable cores" in result.stderr
