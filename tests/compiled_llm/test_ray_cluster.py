import subprocess
import sys

import psutil
import pytest

from compiled_llm.ray_cluster import _END_WITH_PARENT, confine_serve_replica, confined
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


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ties a process to its parent")
def test_a_private_name_that_ray_has_dropped_fails_loudly(monkeypatch):
    pytest.importorskip("ray.serve")
    monkeypatch.delattr("ray._private.services._build_python_executable_command_memory_profileable")
    with pytest.raises(AttributeError, match="memory_profileable"), confined():
        pass
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.delattr("ray.serve._private.replica.add_port_to_grpc_server")
    with pytest.raises(AttributeError, match="add_port_to_grpc_server"):
        confine_serve_replica()
