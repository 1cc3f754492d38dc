import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest
from starlette.testclient import TestClient

from compiled_llm import AsyncEngineArgs
from compiled_llm.cli.main import main
from compiled_llm.engine import startup
from compiled_llm.server.app import create_app
from compiled_llm.server.frontend import Frontend
from compiled_llm.tokenizer import Tokenizer
from tests.compiled_llm.server.scripted_cli import scripted_runner
from tests.compiled_llm.server.servers import KEY, SCRIPTED, eventually, serving

ENDLESS = {"prompt": "DAWDLE", "max_tokens": 370, "temperature": 0}


def test_a_full_queue_answers_429_and_clients_that_leave_are_aborted(scripted):
    aborted = scripted.metric("request_success_total", finished_reason="abort")
    running = [scripted.send("/v1/completions", ENDLESS | {"stream": stream}) for stream in (True, False)]
    eventually(lambda: scripted.metric("num_requests_running") == 2)
    queued = scripted.send("/v1/completions", ENDLESS)
    eventually(lambda: scripted.metric("num_requests_waiting") == 1)
    with pytest.raises(openai.RateLimitError) as refusal:
        scripted.complete("one too many")
    assert refusal.value.response.headers["Retry-After"] == "1"

    queued.close()
    eventually(lambda: scripted.metric("num_requests_waiting") == 0)
    assert scripted.metric("num_requests_running") == 2
    for connection in running:
        connection.close()
    eventually(scripted.is_idle)
    assert scripted.metric("request_success_total", finished_reason="abort") == aborted + 3
    assert scripted.complete("SAYroom|").choices[0].text == "room"


def test_a_client_that_does_not_read_holds_up_nobody(server):
    # Some 20 MB of events, which is more than the sockets can hold.
    body = {
        "prompt": "x" * 300,
        "echo": True,
        "logprobs": 20,
        "prompt_logprobs": 20,
        "n": 32,
        "max_tokens": 1,
    }
    finished = server.metric("e2e_request_latency_seconds_count")
    with closing(server.send("/v1/completions", body | {"stream": True})) as stalled:
        eventually(lambda: server.metric("e2e_request_latency_seconds_count") > finished)
        assert server.complete("Hi", max_tokens=1).usage.completion_tokens == 1
        assert stalled.getresponse().read().count(b"data: ") == 33


def test_sigterm_drains_and_then_ends_what_is_left(tiny_llama, tmp_path):
    with serving(SCRIPTED, tiny_llama, tmp_path, "--shutdown-timeout", "3") as server:
        endless = server.complete("DAWDLE", max_tokens=370, stream=True)
        short = server.complete("DAWDLE", max_tokens=10, stream=True)
        server.process.terminate()
        assert "".join(chunk.choices[0].text for chunk in short) == "z" * 10
        with pytest.raises(openai.APIError, match="shut down"):
            list(endless)
        assert server.process.wait(60) == 0


def test_a_dead_engine_fails_open_requests_and_the_process(tiny_llama, tmp_path):
    with serving(SCRIPTED, tiny_llama, tmp_path) as server:
        bystander = server.complete("DAWDLE", max_tokens=370, stream=True)
        with pytest.raises(openai.InternalServerError, match="engine failed"):
            server.complete("CRASH")
        with pytest.raises(openai.APIError, match="engine failed"):
            list(bystander)
        assert server.process.wait(60) == 1
        assert "told to crash" in server.log.read_text()


@pytest.fixture
def client(tiny_llama, monkeypatch):
    """Of an app in this process, which outlives its engine."""
    monkeypatch.setattr(startup, "start_runner", scripted_runner)
    frontend = Frontend(AsyncEngineArgs(tiny_llama, optimization_level=0))
    with frontend.llm, TestClient(create_app(frontend, None, 1)) as client:
        yield client


def test_health_fails_once_the_engine_is_dead(client):
    assert client.get("/health").status_code == 200
    assert client.post("/v1/completions", json={"prompt": "CRASH"}).status_code == 503
    assert client.get("/health").status_code == 503


def test_a_stream_runs_while_another_prompt_is_tokenized(client, monkeypatch):
    tokenizing, streamed, encode = threading.Event(), threading.Event(), Tokenizer.encode

    def slow_encode(self, text, *rest):
        if text == "huge":
            tokenizing.set()
            assert streamed.wait(60)
        return encode(self, text, *rest)

    monkeypatch.setattr(Tokenizer, "encode", slow_encode)
    with ThreadPoolExecutor(1) as pool:
        huge = pool.submit(client.post, "/v1/completions", json={"prompt": "huge"})
        assert tokenizing.wait(60)
        assert '"text":"a"' in client.post("/v1/completions", json={"prompt": "SAYa|", "stream": True}).text
        streamed.set()
        assert huge.result().status_code == 200


def test_a_busy_port_is_reported_before_the_model_is_read(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "./no-such-model", "--port", str(taken.getsockname()[1])]) == 2
    assert "cannot listen on 127.0.0.1" in capsys.readouterr().err


def test_the_key_is_secret_and_cannot_be_empty(capsys):
    assert KEY not in repr(AsyncEngineArgs("model", api_key=KEY))
    assert main(["serve", "./no-such-model", "--api-key", ""]) == 2
    assert "api_key" in capsys.readouterr().err


def test_bench_serve_measures_a_running_server(server, capsys):
    before = server.metric("generation_tokens_total")
    flags = (
        f"tiny --base-url {server.url} --api-key {KEY} --num-prompts 3 --output-len 4 --repetitions 1 --json"
    )
    assert main(["bench", "serve", *flags.split()]) == 0
    assert list(json.loads(capsys.readouterr().out)["inter_token_latency_ms"]) == ["p50", "p90", "p99"]
    assert server.metric("generation_tokens_total") == before + 2 * 3 * 4
