"""`make test-gpu`, as far as it goes without a GPU."""

import json
import sys

import psutil
import pytest

from tests.gpu.run import PYTEST, Stage, plan, run
from tests.gpu.stages.sizes import REHEARSAL

# Starts a worker, says which, and never ends.
HANGS = "import subprocess, time; print(subprocess.Popen(['sleep', '600']).pid); time.sleep(600)"
# The kernel forgets the residual, which the way around cuBLAS does not.
BREAKS_THE_MATMUL = """
import runpy
from model_executor.kernels.triton import linear
right = linear.in_one_kernel
linear.in_one_kernel = lambda *given: right(*given[:-1], given[-1]._replace(residual=None))
runpy.run_module("tests.gpu.stages.sweep", run_name="__main__")
"""
# The first test spoils its process as an illegal access does.
SPOILS_CUDA = """
import sys, unittest.mock

def test_first():
    sys.modules["torch"] = unittest.mock.Mock(**{"cuda.synchronize.side_effect": RuntimeError})
    raise RuntimeError("an illegal " + "access")

def test_second():
    assert "torch" not in sys.modules
"""


def outcomes(results):
    return {
        name: each["outcome"] for name, each in json.loads((results / "summary.json").read_text()).items()
    }


def test_the_deadlines_add_up_to_ten_minutes_at_most(tmp_path):
    assert sum(max(stage.seconds for stage in group) for group in plan(tmp_path)) <= 600


def test_a_stage_that_hangs_is_ended_with_its_workers_and_the_run_goes_on(tmp_path):
    reads_summary = f"assert 'timed out' in open({str(tmp_path / 'summary.json')!r}).read()"
    stages = [
        Stage("hangs", 3, [sys.executable, "-c", HANGS]),
        Stage("lacks", 60, "no such tool"),
        Stage("last", 60, [sys.executable, "-c", reads_summary]),
    ]
    assert not run([[stage] for stage in stages], tmp_path)
    assert outcomes(tmp_path) == {"hangs": "timed out", "lacks": "skipped", "last": "passed"}
    worker = int((tmp_path / "hangs.log").read_text())
    assert not psutil.pid_exists(worker) or psutil.Process(worker).status() == psutil.STATUS_ZOMBIE


def test_a_failure_is_logged_at_once_and_its_spoilt_worker_is_replaced(tmp_path):
    pytest.importorskip("xdist")
    (tmp_path / "test_spoils.py").write_text(SPOILS_CUDA)
    assert not run([[Stage("tests", 120, [*PYTEST, "-n", "1", str(tmp_path / "test_spoils.py")])]], tmp_path)
    log = (tmp_path / "tests.log").read_text()
    assert log.index("RuntimeError: an illegal access") < log.index("PASSED")


@pytest.mark.slow
def test_the_whole_run_is_rehearsed_with_one_stage_made_to_fail(tmp_path):
    pytest.importorskip("triton")
    broken = f"sweep-{next(iter(REHEARSAL.models))}"

    def planted(stage):
        command = [sys.executable, "-c", BREAKS_THE_MATMUL, *stage.command[3:]]
        return stage._replace(command=command) if stage.name == broken else stage

    groups = [list(map(planted, group)) for group in plan(tmp_path, rehearse=True)]
    assert not run(groups, tmp_path, rehearse=True, stretch=10)
    logs = {path.stem: path.read_text()[-3000:] for path in tmp_path.glob("*.log")}
    for stage in (stage for group in groups for stage in group):
        assert outcomes(tmp_path)[stage.name] == ("failed" if stage.name == broken else "passed"), logs[
            stage.name
        ]
    assert "is off by" in logs[broken]

    figures = [json.loads(line) for line in (tmp_path / "figures.jsonl").read_text().splitlines()]
    for name in REHEARSAL.models:
        own = [each for each in figures if each.get("model") == name]
        assert [each["kind"] for each in own] == [
            "cudnn",
            "start",
            *["decode"] * 4,
            "prefill",
            "memory",
            "verify",
            "decode",
        ]
        assert own[1]["untuned"] == []
        assert all(each["share_of_floor"] > 0 for each in own if each["kind"] == "decode")
        assert {own[2]["fused_matmuls"], own[-1]["fused_matmuls"]} == {False, True}
        assert len(list((tmp_path / "profiles" / name).iterdir())) == 1
