"""Ranks in real processes give what one rank gives."""

import gzip
import ipaddress
import os
import time
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file

from compiled_llm import SamplingParams
from compiled_llm.executor import actors
from compiled_llm.executor.interface import RankFailedError
from model_executor.control import GetWeightBytes
from tests.support.checkpoints import save_tiny
from tests.support.engines import FUSIONS, replayed, runner_of
from tests.support.marks import slow
from tests.support.ranks import (
    answers,
    assert_gone,
    assert_same,
    descendants,
    one_rank_answers,
    rank_processes,
    start,
)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("backend", "compiler"),
    [("mp", "eager"), *(slow(ranks, each) for ranks in ("mp", "ray") for each in (None, "inductor"))],
    indirect=["backend"],
)
def test_two_ranks_give_the_tokens_of_one_and_hold_half_the_weights(tiny_llama, one_rank, backend, compiler):
    level, kernels = (2, "cpu") if compiler else (0, "reference")
    with start(tiny_llama, ranks=1, kernel_backend=kernels, attention_backend=kernels) as llm:
        whole = sum(parameter.nbytes for parameter in runner_of(llm).model.parameters())
    compilation = {"backend": compiler} if compiler else {}
    with start(tiny_llama, level, compilation=compilation, distributed_executor_backend=backend) as llm:
        ranks = rank_processes(descendants())
        assert len(ranks) == 2
        assert_same(answers(llm), one_rank)
        # Packing pads the tiny model's odd sizes.
        shares = [held / whole for held in llm.control(GetWeightBytes())]
        assert [0.5 <= share < (0.6 if level else 0.51) for share in shares] == [True] * 2
        if level:
            report = llm.compile_report()
            assert all(report.pass_matches[name] for name in FUSIONS)
            assert ("full_decode", 4) in replayed(llm)
            assert "compiled_llm.all_reduce.default" in report.unrecorded_ops
            # One rank compiled for both.
            assert report.compilations in (0, report.distinct_pieces)
        with pytest.raises(ValueError, match=r"verify looks inside the model.*tensor_parallel_size"):
            llm.verify()
        for process in ranks:
            listening = [one for one in process.net_connections() if one.status == psutil.CONN_LISTEN]
            addresses = [ipaddress.ip_address(one.laddr.ip) for one in listening]
            assert addresses and all((getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in addresses)
    assert_gone(ranks)


@pytest.mark.parametrize("backend", [slow("mp"), "ray"], indirect=True)
def test_calls_reach_every_rank_and_a_dead_one_fails_the_request(
    tiny_llama, one_rank, backend, tmp_path, monkeypatch
):
    other = save_tiny(tmp_path / "other", seed=1)
    expected, weights = one_rank_answers(other), load_file(Path(other, "model.safetensors"))
    monkeypatch.setattr(actors, "_PIECE_BYTES", 100_000)
    profiler = {"profiler": "torch", "torch_profiler_dir": str(tmp_path / "traces")}
    options = {"distributed_executor_backend": backend, "profiler_config": profiler, "async_scheduling": True}
    with start(tiny_llama, **options) as llm:
        with pytest.raises(ValueError, match=r"norm\.weight"):
            llm.update_weights(weights | {"model.norm.weight": weights["model.norm.weight"][:-1]})
        assert_same(answers(llm), one_rank)
        llm.update_weights(weights)
        assert_same(answers(llm), expected)
        llm.sleep(1)
        llm.wake_up()
        assert_same(answers(llm), expected)

        with pytest.raises(ValueError, match="no profile"):
            llm.stop_profile()
        llm.start_profile()
        llm.generate("Hi", SamplingParams(max_tokens=1), use_tqdm=False)
        first = llm.stop_profile()
        traces = sorted((tmp_path / "traces").iterdir())
        assert traces[0] == first and [path.name.split("-")[2] for path in traces] == ["rank0", "rank1"]
        assert all(b"compiled_llm::all_reduce" in gzip.decompress(path.read_bytes()) for path in traces)

        ranks = rank_processes(descendants())
        stream = llm.stream("Hi", SamplingParams(max_tokens=300, ignore_eos=True))
        next(stream)
        ranks[1].kill()
        killed = time.monotonic()
        with pytest.raises(RankFailedError, match=r"rank \d.* died"):
            list(stream)
        assert time.monotonic() - killed < 10
        assert_gone(ranks)
        with pytest.raises(RankFailedError, match="died"):
            llm.generate("Hi", use_tqdm=False)


def test_more_ranks_than_the_cluster_has_cores_are_refused(tmp_path, local_ray):
    ranks = len(os.sched_getaffinity(0)) + 1
    sizes = {"num_attention_heads": ranks, "num_key_value_heads": 1, "intermediate_size": ranks}
    model = save_tiny(tmp_path, hidden_size=2 * ranks, **sizes)
    with pytest.raises(ValueError, match=r"the Ray cluster has \d+ CPUs; add machines, or set it to at most"):
        start(model, ranks=ranks, distributed_executor_backend="ray")


@pytest.mark.slow
def test_each_rank_has_a_dump_with_its_collectives(tiny_llama, one_rank, tmp_path):
    with start(tiny_llama, 2, compilation={"backend": "eager", "debug_dump_path": str(tmp_path)}) as llm:
        assert_same(answers(llm), one_rank)
    for rank in ("rank_0", "rank_1"):
        assert "all_reduce" in next((tmp_path / rank).glob("*traced_graph.py")).read_text()


@pytest.mark.parametrize(
    ("threads", "nodes", "free", "expected"),
    [("", [2], 2, 1), ("", [8, 8], 16, 8), ("", [16, 2], 18, 8), ("", [8, 8], 6, 3), ("2", [8, 8], 16, 2)],
)
def test_two_ranks_get_equal_cores_of_a_cluster(monkeypatch, threads, nodes, free, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    assert actors.cores_per_rank(2, nodes, free) == expected
