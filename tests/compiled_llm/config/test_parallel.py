import socket
import sys

import pytest

from compiled_llm import CompiledLLM, EngineArgs
from compiled_llm.cli.main import main
from compiled_llm.config import environment
from model_executor.config import ShardConfig
from model_executor.platforms import CpuPlatform
from model_executor.platforms.cores import divide_cores
from tests.support.checkpoints import edited_copy

ADDRESS = "127.0.0.1:6379"  # only resolved, never joined


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(CpuPlatform, "device_count", lambda _: 4)


@pytest.mark.parametrize(
    ("options", "backend"),
    [
        ({}, "uni"),
        ({"tensor_parallel_size": 2}, "mp"),
        ({"tensor_parallel_size": 2, "ray_address": ADDRESS}, "ray"),
        ({"tensor_parallel_size": 2, "ray_address": ADDRESS, "data_parallel_size": 2}, "mp"),
    ],
)
def test_the_default_backend(resolve, options, backend):
    assert resolve(**options).parallel_config.distributed_executor_backend == backend


@pytest.mark.parametrize(
    ("sizes", "ranks", "message"),
    [
        ({}, 4, "4 does not divide the model's 6 attention heads; use 1 or 2$"),
        ({"intermediate_size": 108}, 3, "neither divides the model's 2 key/value heads .*; use 1, 2 or 6$"),
        ({}, 6, "does not divide the model's intermediate size of 106; use 1 or 2$"),
        ({"intermediate_size": 108}, 6, "needs a core and this process can use 4; use 1 or 2, or more"),
    ],
)
def test_a_refused_size_names_those_that_work(tiny_llama, tmp_path, sizes, ranks, message):
    model = edited_copy(tiny_llama, tmp_path, config=lambda config: config | sizes)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=message):
        EngineArgs(model, device="cpu", tensor_parallel_size=ranks).create_engine_config()


def test_more_ranks_than_gpus(on_gpu):
    with pytest.raises(ValueError, match="needs a GPU and this process can use 1; use 1, or more"):
        on_gpu(tensor_parallel_size=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"distributed_executor_backend": "uni"}, "use mp or ray"),
        ({"distributed_executor_backend": "mp", "ray_address": ADDRESS}, "leave ray_address out"),
        ({"distributed_executor_backend": "mpi"}, "uni.*mp.*ray"),
        ({"pipeline_parallel_size": 4}, "the model has only 3 layers"),
        ({"data_parallel_size": 2}, "serve.*run-batch"),
        ({"compilation_config": {"custom_passes": ["__main__:Mine"]}}, "move it to a module"),
    ],
)
def test_conflicts(tiny_llama, options, message):
    with pytest.raises(ValueError, match=message):
        CompiledLLM(tiny_llama, device="cpu", tensor_parallel_size=2, **options)


def test_a_missing_extra_is_named(tiny_llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ValueError, match=r"compiled-llm\[ray\]"):
        CompiledLLM(tiny_llama, device="cpu", distributed_executor_backend="ray")


def test_an_unreachable_cluster_is_refused(tiny_llama):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(ValueError, match=f"no Ray cluster answers at '{address}'"):
            CompiledLLM(tiny_llama, device="cpu", tensor_parallel_size=2, ray_address=address)


@pytest.mark.parametrize("command", [["verify"], ["explain", "--output", "unused"]])
def test_commands_that_need_the_model_in_their_process(tiny_llama, command, capsys):
    assert main([*command, "--model", tiny_llama, "--device", "cpu", "-tp", "2"]) == 2
    assert "leave tensor_parallel_size" in capsys.readouterr().err


def test_the_servers_key_does_not_follow_the_ranks(monkeypatch):
    for name in ("COMPILED_LLM_API_KEY", "HF_TOKEN", "UNRELATED"):
        monkeypatch.setenv(name, "secret")
    assert [name for name, value in environment.for_ranks().items() if value == "secret"] == ["HF_TOKEN"]


def test_a_ranks_kv_heads_are_those_that_its_queries_read():
    for size in (1, 2, 4, 8):
        for shard in (ShardConfig(rank, size) for rank in range(size)):
            assert set(shard.kv_span(2)) == {query // 4 for query in shard.span(8)}


def test_ranks_keep_to_a_socket(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    for cpu in range(8):  # 4 to 7 are the second threads of the cores
        topology = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology"
        topology.mkdir(parents=True)
        (topology / "physical_package_id").write_text(f"{cpu % 4 // 2}\n")
        (topology / "core_id").write_text(f"{cpu % 2}\n")
    assert divide_cores(2, tmp_path) == [[0, 4, 1, 5], [2, 6, 3, 7]]
