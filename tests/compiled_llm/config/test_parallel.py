import socket
import sys

import pytest

from compiled_llm import CompiledLLM, EngineArgs
from compiled_llm.cli.main import main
from compiled_llm.config import environment
from compiled_llm.config.parallel import ParallelConfig
from compiled_llm.config.parser import Parser, add_engine_arguments, read_engine_arguments
from compiled_llm.replicas.deployment import replica_args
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


@pytest.mark.parametrize(
    ("flags", "replicas", "node", "ranks_here"),
    [
        ("-dp 4", [0, 1, 2, 3], 0, 1),
        ("-pp 2 -tp 4 --nnodes 2 -r 1", [0], 1, 4),
        ("-dp 4 --data-parallel-rank 2 --data-parallel-address a --data-parallel-rpc-port 1", [2], 0, 1),
        ("-dp 4 --data-parallel-external-lb --nnodes 4 -r 3", [3], 0, 1),
        ("-dp 4 --data-parallel-rank 3 --nnodes 4", [3], 0, 1),
        ("-dp 2 -pp 2 -tp 2 --data-parallel-external-lb --nnodes 4 -r 3", [1], 1, 2),
        ("-dp 4 --data-parallel-hybrid-lb --nnodes 2 -r 1", [2, 3], 0, 1),
        ("-dp 4 --data-parallel-hybrid-lb --data-parallel-size-local 3", [0, 1, 2], 0, 1),
        ("-dp 4 --data-parallel-start-rank 3 --data-parallel-size-local 1", [3], 0, 1),
        ("-dp 4 -dph -dpr 2 -dpl 2", [2, 3], 0, 1),
        ("-dp 4 -dpe -dpn 1", [1], 0, 1),
    ],
)
def test_what_a_node_runs_is_inferred(flags, replicas, node, ranks_here):
    parallel = parallel_of(flags)
    assert (list(parallel.replicas), parallel.node_in_replica) == (replicas, node)
    assert parallel.ranks_per_node == ranks_here


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-dp 2 --data-parallel-external-lb --data-parallel-hybrid-lb", "choose one mode"),
        ("-dp 2 --data-parallel-rank 0 --data-parallel-start-rank 0", "choose one mode"),
        ("-dp 2 --data-parallel-external-lb", "needs data_parallel_rank"),
        ("-dp 4 --data-parallel-external-lb --nnodes 2", "or a node for each replica"),
        ("-dp 2 --data-parallel-rank 2", "would run the replicas 2 to 2"),
        ("-dp 4 --data-parallel-rank 0 --data-parallel-size-local 2", "external mode runs one replica"),
        ("-dp 2 --data-parallel-hybrid-lb", "needs data_parallel_size_local"),
        ("-dp 4 --data-parallel-start-rank 3 --data-parallel-size-local 2", "the replicas 3 to 4"),
        ("-dp 4 --data-parallel-size-local 2", "one server cannot reach the others"),
        ("-dp 2 --nnodes 2", "one server cannot reach the others"),
        ("-dp 2 --nnodes 2 -r 0 --data-parallel-rank 1", "has the replicas 0 to 0, but"),
        ("-pp 2 --nnodes 2 -r 2", "node_rank must be below nnodes"),
        ("-pp 2 --nnodes 2 --distributed-executor-backend ray", "without Ray"),
        ("-pp 3 --nnodes 2", "cannot share its 3 ranks"),
        ("-dp 3 -tp 2 --nnodes 2", "neither divides"),
        ("-pp 2 --distributed-executor-backend uni", "pipeline_parallel_size is 2; use mp or ray"),
    ],
)
def test_modes_that_exclude_each_other_are_refused(flags, message):
    with pytest.raises(ValueError, match=message):
        parallel_of(flags)


def parallel_of(flags):
    parser = Parser()
    add_engine_arguments(parser)
    return read_engine_arguments(parser.parse_strictly(["model", *flags.split()]), EngineArgs).build(
        ParallelConfig
    )


def test_replicas_behind_an_outside_balancer_differ_in_their_seeds(tiny_llama):
    with CompiledLLM(
        tiny_llama, optimization_level=0, seed=5, data_parallel_size=4, data_parallel_rank=2
    ) as llm:
        assert llm.config.model_config.seed == 7
    args = EngineArgs(
        tiny_llama, seed=5, data_parallel_size=4, data_parallel_hybrid_lb=True, nnodes=2, node_rank=1
    )
    own = [replica_args(args, number, "cpu", "uni") for number in args.build(ParallelConfig).replicas]
    assert [each.create_engine_config().model_config.seed for each in own] == [7, 8]
