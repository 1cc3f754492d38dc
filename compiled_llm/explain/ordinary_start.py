"""Times a start as users have it: in a new process, with no dump, up to the end of a first step."""

import json
import logging
import os
import pickle
import subprocess
import sys
import time
from contextlib import closing
from typing import Any

from compiled_llm.config.engine import EngineConfig
from compiled_llm.executor import start_runner
from compiled_llm.explain.profile import example_steps
from compiled_llm.plugins import load_plugins
from model_executor.control import GetCompileReport

logger = logging.getLogger(__name__)

_PROMPT_TOKENS = 8


def time_ordinary_start(config: EngineConfig) -> dict[str, Any] | None:
    """None if it fails, which should not cost the rest of the report."""
    logger.info("Starting again in a new process, to time a start without a dump.")
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__, str(time.monotonic())],
        input=pickle.dumps(config),
        capture_output=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        check=False,
    )
    if child.returncode:
        said = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        logger.warning("That start failed with status %d, so the report lacks it. %s", child.returncode, said)
        return None
    return json.loads(child.stdout.splitlines()[-1])


def _start(config: EngineConfig, began: float) -> dict[str, Any]:
    """`began` is by the monotonic clock, which all processes share."""
    imports = time.monotonic() - began
    load_plugins()
    with closing(start_runner(config)) as runner:
        started, report = time.monotonic(), runner.control(GetCompileReport())
        runner.submit(example_steps(config, runner, _PROMPT_TOKENS)["prefill"]).result()
        first_step = time.monotonic() - started
    phases = {"Python and imports": imports, **report.startup_seconds}
    phases["other"] = max(0.0, started - began - sum(phases.values()))
    return {"seconds": {**phases, "first step": first_step}, "cache_hit": report.cache_hit}


if __name__ == "__main__":
    print(f"\n{json.dumps(_start(pickle.load(sys.stdin.buffer), float(sys.argv[1])))}")
