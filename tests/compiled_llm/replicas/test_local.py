"""Replicas on the Ray that the command starts for itself."""

import contextlib
import json
import os
import signal
import string
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from compiled_llm.cli.main import main
from model_executor.runner import threads
from tests.support.checkpoints import save_tiny
from tests.support.clusters import addresses_in_use, is_gone, replica_process
from tests.support.servers import REAL, ROOT, Server, eventually, serving
from tests.support.tiers import replay

pytestmark = pytest.mark.slow


def test_one_replica_compiles_and_ctrl_c_leaves_nothing(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("COMPILED_LLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    command = [
        *REAL,
        "serve",
        tiny_llama,
        "-O1",
        "--device",
        "cpu",
        "--port",
        "0",
        "-dp",
        "2",
        "--skip-tokenizer-init",
        "--max-num-seqs",
        "2",
    ]
    with (log := tmp_path / "log").open("w") as file:
        process = subprocess.Popen(command, stderr=file, cwd=ROOT, process_group=0)
    try:
        eventually(lambda: "Serving" in log.read_text() or process.poll() is not None, 900)
        server = Server(process, log)
        compilations = [server.metric("compilations_total", engine=engine) for engine in "01"]
        assert min(compilations) == 0 < max(compilations)
        processes = psutil.Process(process.pid).children(recursive=True)
        assert {address.is_loopback for address in addresses_in_use(processes)} == {True}
        # As a terminal does.
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(120) == 130
    finally:
        process.kill()
    eventually(lambda: all(map(is_gone, processes)), 10)
    assert "Traceback" not in log.read_text()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["SIGINT", "SIGKILL"])
def test_a_start_that_is_cut_short_leaves_nothing(tiny_llama, tmp_path, stop):
    command = [*REAL, "serve", tiny_llama, "-O0", "--device", "cpu", "--port", "0", "-dp", "2"]
    with (log := tmp_path / "log").open("w") as file:
        process = subprocess.Popen(command, stderr=file, cwd=ROOT)

    def processes_once_a_replica_loads():
        found = psutil.Process(process.pid).children(recursive=True)
        with contextlib.suppress(psutil.Error):
            return any("ServeReplica" in " ".join(each.cmdline()) for each in found) and found

    try:
        processes = eventually(processes_once_a_replica_loads)
        process.send_signal(stop)
        assert process.wait(120) == (130 if stop == signal.SIGINT else -stop)
    finally:
        process.kill()
    eventually(lambda: all(map(is_gone, processes)), 10)
    assert "Traceback" not in log.read_text()


def test_the_benchmark_runs(tiny_llama, capfd):
    flags = ["-O0", "--device", "cpu", "--copies", "1", "--rounds", "1", "--json", "--skip-tokenizer-init"]
    assert main(["bench", "replicas", tiny_llama, *flags]) == 0
    report = json.loads(capfd.readouterr().out)
    assert [row["contender"] for row in report["rows"]] == ["2 replicas", "one engine"]
    assert report["requests"] == 32


def test_each_replica_may_have_ranks(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "usable_cores", lambda *_: 4)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    body = {"prompt": "Hello", "temperature": 0, "max_tokens": 4, "ignore_eos": True}
    lines = [{"custom_id": str(n), "url": "/v1/completions", "body": body} for n in range(4)]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))

    def texts(*flags):
        target = tmp_path / f"out-{len(flags)}.jsonl"
        fixed = ["-O0", "--device", "cpu", "--dtype", "float32", "-i", str(source), "-o", str(target)]
        assert main(["run-batch", tiny_llama, *fixed, *flags]) == 0
        records = map(json.loads, target.read_text().splitlines())
        return [record["response"]["body"]["choices"][0]["text"] for record in records]

    assert texts("-dp", "2", "-tp", "2") == texts()


def test_split_replicas_give_one_engines_text_and_survive_the_one_that_prefills(tiny_llama, tmp_path):
    def ask(server, letter):
        body = {"prompt": letter * 200, "max_tokens": 12, "seed": 1, "ignore_eos": True}
        reply = server.ask("/v1/completions", body)[1]
        return reply["choices"][0]["text"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    with serving(REAL, tiny_llama, tmp_path, "--dtype", "float32") as server:
        expected = {letter: ask(server, letter)[0] for letter in "abcd"}
    replays = f"ipc://{tmp_path}/replay"
    events = {"enable_kv_cache_events": True, "endpoint": f"ipc://{tmp_path}/pub", "replay_endpoint": replays}
    flags = ["--dtype", "float32", "-dp", "2", "--num-prefill-replicas", "1"]
    with serving(REAL, tiny_llama, tmp_path, *flags, "--kv-events-config", json.dumps(events)) as server:
        assert ask(server, "a") == (expected["a"], 192)
        assert [server.metric("generation_tokens_total", engine=engine) for engine in "01"] == [1, 12]
        assert {batch.data_parallel_rank for batch in replay(f"{replays}_dp1").values()} == {1}
        processes = psutil.Process(server.process.pid).children(recursive=True)
        assert {address.is_loopback for address in addresses_in_use(processes)} == {True}
        prefiller = replica_process(server.log, 0)
        try:
            prefiller.suspend()
            assert ask(server, "d") == (expected["d"], 0)
            assert "Replica 0 died" not in server.log.read_text()  # so Serve had not noticed yet
            prefiller.resume()
            assert any(ask(server, letter)[1] or time.sleep(1) for letter in string.ascii_uppercase)
            prefiller.suspend()
            with ThreadPoolExecutor() as clients:
                reply = clients.submit(ask, server, "b")
                time.sleep(1)
                prefiller.kill()
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                prefiller.kill()
        assert reply.result() == (expected["b"], 0)
        eventually(lambda: "Replica 0 has been replaced" in server.log.read_text())
        assert ask(server, "c") == (expected["c"], 192)
        server.process.terminate()
        assert server.process.wait(120) == 0


def test_an_operator_and_stored_responses_reach_every_replica(tiny_llama, tmp_path):
    with serving(REAL, tiny_llama, tmp_path, "-dp", "2", "--enable-admin-routes") as server:
        body = {"input": "a", "max_output_tokens": 4, "temperature": 0}
        body["previous_response_id"] = server.ask("/v1/responses", body)[1]["id"]

        def replies():
            answers = [server.ask("/v1/responses", body) for _ in range(2)]
            return {
                reply["output"][0]["content"][0]["text"] if status == 200 else status
                for status, reply in answers
            }

        (text,) = replies()
        assert (server.ask("/sleep?level=2", {})[0], replies()) == (200, {503})
        assert (server.ask("/wake_up", {})[0], replies()) == (200, {text})
        assert server.ask("/reload_weights", {"path": save_tiny(tmp_path / "other", seed=1)})[0] == 200
        assert len(replies() - {text}) == 1
        assert all(server.metric("generation_tokens_total", engine=engine) for engine in "01")
        server.process.terminate()
        assert server.process.wait(120) == 0
