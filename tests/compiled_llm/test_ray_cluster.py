import subprocess
import sys

import psutil
import pytest

from compiled_llm.ray_cluster import _END_WITH_PARENT
from tests.support.ranks import assert_gone


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ties a process to its parent")
def test_an_agent_ends_when_its_node_is_killed():
    agent = [sys.executable, "-c", "import os, time; print(os.getpid(), flush=True); time.sleep(60)"]
    node = [sys.executable, "-c", "import subprocess, sys; subprocess.run(sys.argv[1:])"]
    command = [*node, sys.executable, "-c", _END_WITH_PARENT, *agent]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        child = psutil.Process(int(process.stdout.readline()))
        process.kill()
    assert_gone([child])
