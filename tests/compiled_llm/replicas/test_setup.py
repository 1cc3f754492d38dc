"""What is decided, or refused, before any replica starts."""

import importlib.util
import pickle
import socket

import pytest

from compiled_llm import AsyncEngineArgs
from compiled_llm.cli.main import main
from compiled_llm.config.server import FrontendConfig
from compiled_llm.replicas.deployment import replica_args
from compiled_llm.replicas.resources import Share, divide, most_on_a_node


def nodes(kind, *counts):
    return [{kind: float(count)} for count in counts]


@pytest.mark.parametrize(
    ("counts", "replicas", "ranks", "options", "cpus"),
    [
        ((16,), 3, 1, {}, 5),
        ((8, 8), 3, 1, {}, 4),
        ((2, 12), 2, 1, {}, 6),
        ((14,), 2, 2, {}, 6),
        ((16,), 2, 2, {"threads": 4}, 4),
        ((16,), 2, 2, {"threads": 1}, 2),
        ((1, 1, 1, 1), 2, 2, {"spans_nodes": True}, 2),
    ],
)
def test_replicas_get_the_most_cpus_that_all_can_have(counts, replicas, ranks, options, cpus):
    assert divide(nodes("CPU", *counts), replicas, ranks, "cpu", **options) == Share(cpus, 0)


@pytest.mark.parametrize(
    ("counts", "cpus", "replicas", "together"),
    [((16,), 1, 2, 2), ((8, 8), 4, 3, 2), ((0, 8, 8), 8, 2, 1), ((1, 1, 1, 1), 2, 2, 1)],
)
def test_memory_is_divided_among_the_replicas_that_fit_a_node(counts, cpus, replicas, together):
    assert most_on_a_node(nodes("CPU", *counts), Share(cpus, 0), replicas) == together


def test_each_rank_gets_a_gpu():
    assert divide(nodes("GPU", 0, 8), 2, 2, "cuda", threads=64) == Share(0, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((nodes("GPU", 2, 1), 4, 1, "cuda"), "have 2, 1; use data_parallel_size 3 or less"),
        ((nodes("CPU", 8), 2, 1, "cuda"), "GPUs .* have 0; use more nodes"),
        (
            (nodes("GPU", 3, 1), 2, 2, "cuda"),
            "smaller tensor_parallel_size, or distributed_executor_backend ray",
        ),
        ((nodes("CPU", 8), 2, 1, "cpu", 8), "smaller OMP_NUM_THREADS"),
    ],
)
def test_too_few_devices_are_refused_with_what_would_work(arguments, message):
    with pytest.raises(ValueError, match=message):
        divide(*arguments)


def test_a_replica_has_the_users_options_but_not_the_endpoints(tiny_llama, tmp_path):
    (path := tmp_path / "server.yaml").write_text(
        "api-key: sesame\nray-address: 127.0.0.1:2000\ndp: 2\nseed: 5\n"
    )
    options = {"max_num_seqs": 3, "optimization_level": 1, "served_model_name": ["a", "b"], "device": "cpu"}
    options["compilation_config"] = {"cudagraph_mode": "PIECEWISE", "pass_config": {"fuse_silu_mul": True}}
    own = replica_args(AsyncEngineArgs(tiny_llama, config=path, **options), 1, "cpu", "uni")
    assert own.create_engine_config() == AsyncEngineArgs(tiny_llama, seed=6, **options).create_engine_config()
    assert own.seed == 6
    assert own.build(FrontendConfig).served_model_name == ["a", "b"]
    assert b"sesame" not in pickle.dumps(own)


@pytest.mark.parametrize("missing", ["ray", "opencensus"])
def test_a_missing_extra_is_named(missing, monkeypatch, capsys):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == missing else find_spec(name)
    )
    assert main(["serve", "./no-such-model", "--port", "0", "-dp", "2"]) == 2
    assert "pip install 'compiled-llm[ray]'" in capsys.readouterr().err


def test_a_cluster_that_does_not_answer_is_refused(capsys):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert main(["serve", "./no-such-model", "--port", "0", "-dp", "2", "--ray-address", address]) == 2
    assert f"no Ray cluster answers at '{address}'; give HOST:PORT" in capsys.readouterr().err


@pytest.mark.parametrize("address", ["127.0.0.1", "ray://127.0.0.1:10001", "local"])
def test_a_malformed_address_is_refused(address, capsys):
    assert main(["serve", "./no-such-model", "--port", "0", "-dp", "2", "--ray-address", address]) == 2
    assert "give HOST:PORT" in capsys.readouterr().err
