"""A replica on two nodes without Ray: on loopback, and in network namespaces with a link to cut."""

import contextlib
import datetime
import json
import os
import pickle
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import zmq
from safetensors.torch import load_file

from compiled_llm import EngineArgs, SamplingParams
from compiled_llm.cli.main import main
from compiled_llm.executor import node_link
from compiled_llm.executor.interface import SILENCE_SECONDS, Place
from compiled_llm.executor.rank import Rank
from compiled_llm.executor.ranks import RanksRunner
from model_executor.distributed import group
from tests.support.checkpoints import save_tiny
from tests.support.fake_hosts import InProcessExecutor
from tests.support.fake_runner import FakeRunner
from tests.support.marks import slow
from tests.support.namespaces import ADDRESSES, two_machines
from tests.support.ranks import (
    answers,
    assert_gone,
    assert_same,
    descendants,
    one_rank_answers,
    rank_processes,
    start,
)
from tests.support.servers import REAL, ROOT, eventually

VARIABLE = "COMPILED_LLM_NODE_KEY"
# Prints a reply, and then how a long stream goes.
CLIENT = """
import http.client, json

def ask(**options):
    connection = http.client.HTTPConnection("127.0.0.1", 8000)
    body = {"prompt": "Hi", "ignore_eos": True, **options}
    connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
    return connection.getresponse()

print(json.dumps(json.load(ask(temperature=0, max_tokens=8))["choices"][0]["text"]), flush=True)
stream = ask(stream=True, n=128, max_tokens=380)
stream.readline()
print("streaming", flush=True)
print("failed" if b'"error"' in stream.read() else "finished", flush=True)
"""


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv(VARIABLE, "a secret of this test")


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def serve(tiny_llama, tmp_path):
    started = []

    def run(flags, prefix=(), **variables):
        log = tmp_path / f"{len(started)}.log"
        command = [
            *prefix,
            *REAL,
            "serve",
            tiny_llama,
            "-O0",
            "--device=cpu",
            "--dtype=float32",
            *flags.split(),
        ]
        with log.open("w") as file:
            started.append(subprocess.Popen(command, stderr=file, cwd=ROOT, env=os.environ | variables))
        started[-1].log = log
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["pipeline_parallel_size", "tensor_parallel_size"])
def test_two_nodes_give_the_tokens_of_one_rank(
    tiny_llama, one_rank, tmp_path, serve, port, kind, monkeypatch
):
    monkeypatch.setattr(node_link, "_PIECE_BYTES", 10_000)
    other = save_tiny(tmp_path / "other", seed=1)
    node = serve(f"--nnodes 2 --node-rank 1 --headless --master-port {port} --{kind.replace('_', '-')} 2")
    sizes = {"pipeline_parallel_size": 2, "ranks": 1} if kind.startswith("pipeline") else {}
    with start(tiny_llama, nnodes=2, master_port=port, **sizes) as llm:
        processes = rank_processes(descendants())
        assert len(processes) == 2 and len(rank_processes(descendants(node.pid))) == 1
        assert_same(answers(llm), one_rank)
        llm.update_weights(load_file(Path(other, "model.safetensors")))
        time.sleep(SILENCE_SECONDS + 1)  # An idle node is not a lost one.
        assert_same(answers(llm), one_rank_answers(other))
    assert node.wait(20) == 0, node.log.read_text()
    assert_gone(processes)


@pytest.mark.slow
def test_nodes_that_are_refused_leave_room_for_the_right_one(tiny_llama, one_rank, serve, port):
    flags = f"--nnodes 2 --node-rank 1 --headless --master-port {port}"

    def join():
        wrong = (
            serve(f"{flags} -pp 2", **{VARIABLE: "the secret of another cluster"}),
            serve(f"{flags} -tp 2"),
        )
        statuses = [each.wait() for each in wrong]
        serve(f"{flags} -pp 2")
        return statuses, [each.log.read_text() for each in wrong]

    with ThreadPoolExecutor() as pool:
        joining = pool.submit(join)
        with start(tiny_llama, ranks=1, pipeline_parallel_size=2, nnodes=2, master_port=port) as llm:
            assert_same(answers(llm), one_rank)
    statuses, (stranger, mistaken) = joining.result()
    assert statuses == [2, 2]
    assert f"Is {VARIABLE} the same" in stranger
    assert "its tensor_parallel_size is 2, and the first node's is 1" in mistaken


def test_only_a_holder_of_the_secret_is_heard(port, monkeypatch):
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(contextlib.closing(node_link.Sockets()))
        listening = ours.listening(zmq.PULL, "127.0.0.1", port)
        plain = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.PUSH))
        plain.linger, refusals = 0, [stack.enter_context(plain.get_monitor_socket(zmq.EVENT_DISCONNECTED))]
        plain.connect(f"tcp://127.0.0.1:{port}")
        plain.send(pickle.dumps("without a secret"))
        monkeypatch.setenv(VARIABLE, "the secret of another cluster")
        theirs = stack.enter_context(contextlib.closing(node_link.Sockets()))
        stranger, refusal = theirs.watched(zmq.PUSH, "127.0.0.1", port)
        stranger.send(pickle.dumps("with another secret"))
        assert all(each.poll(60_000) for each in (*refusals, refusal))
        member, _ = ours.watched(zmq.PUSH, "127.0.0.1", port)
        member.send(b"with the secret")
        assert listening.recv() == b"with the secret" and not listening.poll(100)


@pytest.mark.parametrize(
    ("flags", "key", "message"),
    [
        ("-pp 2 --nnodes 2", "", f"needs a secret. Set {VARIABLE}"),
        ("-pp 2 --nnodes 2 --node-rank 1 --headless", "short", f"needs a secret. Set {VARIABLE}"),
        ("-pp 2 --nnodes 2 --headless", None, "this node is a replica's first"),
        ("-pp 2 --nnodes 2 --node-rank 1", None, "start it with `compiled-llm serve --headless`"),
        ("-pp 2 --nnodes 2 --master-addr 0.0.0.0", None, "at which the others reach the first node"),
        ("-pp 2 --nnodes 2 --master-port {busy}", None, "master_port must be free"),
    ],
)
def test_mistakes_are_refused_before_any_rank_starts(tiny_llama, monkeypatch, capsys, flags, key, message):
    if key is not None:
        monkeypatch.setenv(VARIABLE, key)
    command = ["serve"] if "headless" in flags else ["generate", "--prompt", "Hi"]
    with socket.create_server(("127.0.0.1", 0)) as busy:
        given = flags.format(busy=busy.getsockname()[1]).split()
        assert main([command[0], tiny_llama, *command[1:], "-O0", "--device=cpu", *given]) == 2
    assert message in capsys.readouterr().err
    assert not rank_processes(descendants())


@pytest.mark.parametrize("seed", [0, 1])
def test_machines_must_have_the_same_weights(tmp_path, seed):
    here, there = (
        EngineArgs(save_tiny(tmp_path / name, seed=each)).create_engine_config().runner_config()
        for name, each in (("here", 0), ("there", seed))
    )
    executor = InProcessExecutor([FakeRunner(8, 2, 6, False) for _ in ADDRESSES])
    executor.places = [Place(address, 1) for address in ADDRESSES]
    second = executor._ranks[1]
    second.sample_weights = lambda _: Rank.sample_weights(second, there)
    refusal = pytest.raises(ValueError, match=f"other weights on {ADDRESSES[1]} than on {ADDRESSES[0]}")
    with refusal if seed else contextlib.nullcontext():
        RanksRunner(here, executor).close()


def test_a_rank_that_cannot_reach_the_rendezvous_says_so(monkeypatch):
    monkeypatch.setattr(group, "_REACHING", datetime.timedelta(seconds=0.2))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ValueError, match=r"cannot reach the first one at 127\.0\.0\.1.*firewall"):
            group._reach_store(*closed.getsockname())
    listening = group.open_store("127.0.0.1")
    monkeypatch.undo()
    assert group._reach_store("127.0.0.1", listening.port).timeout == listening.timeout


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        slow("cut link", f"node 1 ({ADDRESSES[1]}) has been silent"),
        slow("second node", "Stopping all ranks"),
        slow("its rank", f"on node 1 ({ADDRESSES[1]}), rank 1"),
        slow("first node", None),
    ],
)
def test_a_fault_fails_open_requests_and_ends_both_machines(tiny_llama, serve, fault, reason):
    with start(tiny_llama, ranks=1) as llm:
        params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
        expected = llm.generate("Hi", params, use_tqdm=False)[0].outputs[0].text
    with two_machines() as machines:
        flags = f"-pp 2 --nnodes 2 --master-addr {ADDRESSES[0]} --max-num-seqs 2"
        second = serve(f"{flags} --node-rank 1 --headless", machines.prefix(1))
        first = serve(flags, machines.prefix(0))
        eventually(lambda: "Serving" in first.log.read_text() or first.poll() is not None)
        command = [*machines.prefix(0), sys.executable, "-c", CLIENT]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as client:
            assert json.loads(client.stdout.readline() or "0") == expected, first.log.read_text()
            assert client.stdout.readline() == "streaming\n"
            processes = list(map(psutil.Process, machines.processes()))
            (rank,) = rank_processes(descendants(second.pid))
            struck = time.monotonic()
            faults = {"second node": second.kill, "its rank": rank.kill, "first node": first.kill}
            faults.get(fault, machines.cut_link)()
            outcome = client.stdout.read()
            assert time.monotonic() - struck < 10
        assert_gone(processes, seconds=20)
    if reason:
        assert outcome == "failed\n" and first.wait() == 1 and reason in first.log.read_text()
    if fault != "second node":
        assert second.wait() == 1 and "Stopping this node" in second.log.read_text()
