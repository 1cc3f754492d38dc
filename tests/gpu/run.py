"""`make test-gpu`: checks, tunes and measures the CUDA path in ten minutes.

Each stage is a process with a deadline. A failure stops no other stage, and results are saved as they come.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from tests.gpu.stages.sizes import FULL, REHEARSAL

ROOT = Path(__file__).parents[2]
PYTEST = [sys.executable, "-m", "pytest", "-v", "-rP", "--tb=short", "--continue-on-collection-errors"]
PYTEST += ["-p", "tests.gpu.failures"]
# These need the GPU to themselves.
ALONE = ("tests/gpu/test_memory.py", "tests/gpu/test_races.py")
# The interpreter has time for few tests, and none that needs CUDA itself.
REHEARSED = "(test_sampler and greedy) or (test_triton_in_bf16 and norm_gate) or repeats or is_given_back"


class Stage(NamedTuple):
    name: str
    seconds: float
    # Or the reason why it is skipped.
    command: list[str] | str


def plan(results, rehearse=False):
    """Groups of stages. Those of a group run side by side."""
    models = (REHEARSAL if rehearse else FULL).models

    def script(module, *arguments):
        return [sys.executable, "-m", f"tests.gpu.stages.{module}", str(results), *arguments]

    def tests(*arguments):
        chosen = ["-k", REHEARSED] if rehearse else []
        return [*PYTEST, "-m", "gpu", *chosen, *arguments]

    # Any test that is marked gpu joins the run, wherever it is.
    marked = [
        str(path.relative_to(ROOT))
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        if "mark.gpu" in path.read_text()
    ]
    workers = ["-n", "8"] if importlib.util.find_spec("xdist") and not rehearse else []
    memcheck = script("memcheck")
    if not rehearse:
        sanitizer = shutil.which("compute-sanitizer")
        memcheck = (
            [sanitizer, "--error-exitcode=1", *memcheck] if sanitizer else "no compute-sanitizer on PATH"
        )
    return [
        [Stage("card", 20, script("card"))],
        [
            Stage("tests", 150, tests(*workers, *(path for path in marked if path not in ALONE))),
            *(Stage(f"compile-{name}", 150, script("model", name, "--compile-only")) for name in models),
            *(
                Stage(f"compile-tiles-{name}", 150, script("sweep", name, "--compile-only"))
                for name in models
            ),
        ],
        [Stage("memory", 35, tests(ALONE[0]))],
        [Stage("races", 40, tests(ALONE[1])), Stage("memcheck", 40, memcheck)],
        *([Stage(f"sweep-{name}", 45, script("sweep", name))] for name in models),
        *([Stage(name, 130, script("model", name))] for name in models),
    ]


def run_stage(stage, results, environment, stretch):
    if isinstance(stage.command, str):
        return {"outcome": "skipped", "reason": stage.command}
    start = time.monotonic()
    with (results / f"{stage.name}.log").open("w") as log:
        process = subprocess.Popen(
            stage.command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        outcome = "failed" if process.wait(stage.seconds * stretch) else "passed"
    except subprocess.TimeoutExpired:
        outcome = "timed out"
    finally:  # Its workers too, which would hold on to the GPU.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return {"outcome": outcome, "seconds": round(time.monotonic() - start, 1)}


def run(groups, results, rehearse=False, stretch=1.0):
    """Returns whether no stage failed."""
    results.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
        "COMPILED_LLM_CACHE_ROOT": str(results / "cache"),
        "TRITON_INTERPRET": str(int(rehearse)),
        **({"CUDA_VISIBLE_DEVICES": ""} if rehearse else {}),
    }
    summary = {}
    for group in filter(None, groups):
        with ThreadPoolExecutor(len(group)) as threads:
            running = {threads.submit(run_stage, each, results, environment, stretch): each for each in group}
            for done in as_completed(running):
                name = running[done].name
                summary[name] = done.result()
                (results / "summary.json").write_text(json.dumps(summary, indent=1))
                print(f"{name}:", *summary[name].values(), flush=True)
    return all(each["outcome"] in ("passed", "skipped") for each in summary.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=lambda path: Path(path).absolute(), help="a folder for the results")
    parser.add_argument("--only", nargs="+", metavar="STAGE", help="run only these stages")
    parser.add_argument("--stretch", type=float, default=1.0, help="multiply every deadline by this")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, at small sizes")
    args = parser.parse_args()
    groups = plan(args.results, args.rehearse)
    names = [stage.name for group in groups for stage in group]
    if unknown := set(args.only or ()) - set(names):
        parser.error(f"there is no stage {min(unknown)}; there are {', '.join(names)}")
    groups = [[stage for stage in group if stage.name in (args.only or names)] for group in groups]
    passed = run(groups, args.results, args.rehearse, args.stretch)
    print(f"Logs and figures are in {args.results}.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
