import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import openai
import pytest
from starlette.testclient import TestClient

from compiled_llm import AsyncEngineArgs, AsyncLLM
from compiled_llm.api import startup, step_thread
from compiled_llm.cli.main import main
from compiled_llm.config.server import ServerConfig
from compiled_llm.engine.grammar_pool import WorkerPool
from compiled_llm.server.app import create_app
from compiled_llm.server.frontend import Frontend
from compiled_llm.tokenizer import HUGE_TEXT, Tokenizer
from tests.support.checkpoints import CHAT_TEMPLATE
from tests.support.grammars import ref_chain
from tests.support.scripted_cli import scripted_runner
from tests.support.servers import KEY, SCRIPTED, eventually, serving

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
    with serving(SCRIPTED, tiny_llama, tmp_path, "--shutdown-timeout", "2") as server:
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
def client(tiny_llama, monkeypatch, tmp_path):
    """Of an app in this process, which outlives its engine."""
    monkeypatch.setattr(startup, "start_runner", scripted_runner)
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 90}')
    options = {
        "generation_config": str(tmp_path),
        "chat_template": "{{ tools | tojson if tools else '' }}" + CHAT_TEMPLATE,
    }
    frontend = Frontend(AsyncEngineArgs(tiny_llama, optimization_level=0, **options))
    with frontend.llm, TestClient(create_app(frontend, None, ServerConfig(max_queued_requests=1))) as client:
        yield client


def test_health_fails_once_the_engine_is_dead(client):
    assert client.get("/health").status_code == 200
    assert client.post("/v1/completions", json={"prompt": "CRASH"}).status_code == 503
    assert client.get("/health").status_code == 503


def test_a_stream_runs_while_huge_prompts_wait_to_be_tokenized(client, monkeypatch):
    tokenizing, streamed, encode = threading.Event(), threading.Event(), Tokenizer.encode

    def slow_encode(self, text, *rest):
        if len(text) > HUGE_TEXT:
            tokenizing.set()
            assert streamed.wait(20)
        return encode(self, text[:9], *rest)

    monkeypatch.setattr(Tokenizer, "encode", slow_encode)
    # With one shared thread, a single huge prompt that took it would hold up the stream.
    client.portal.call(lambda: asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1)))
    with ThreadPoolExecutor(1) as pool:
        huge = pool.submit(client.post, "/v1/completions", json={"prompt": "x" * (HUGE_TEXT + 1)})
        assert tokenizing.wait(60)
        assert '"text":"a"' in client.post("/v1/completions", json={"prompt": "SAYa|", "stream": True}).text
        streamed.set()
        assert huge.result().status_code == 200


def test_a_plain_request_passes_those_whose_grammars_compile(client, monkeypatch):
    compiling, answered, first_answer = threading.Event(), threading.Event(), WorkerPool.first_answer

    def slow_answer(self, source):
        compiling.set()
        assert answered.wait(20)
        return first_answer(self, source)

    monkeypatch.setattr(WorkerPool, "first_answer", slow_answer)
    client.portal.call(lambda: asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1)))
    with ThreadPoolExecutor(1) as pool:
        body = {"prompt": "x", "structured_outputs": {"choice": ["a"]}}
        structured = pool.submit(client.post, "/v1/completions", json=body)
        assert compiling.wait(60)
        assert client.post("/v1/completions", json={"prompt": "SAYa|"}).status_code == 200
        answered.set()
        assert structured.result().status_code == 200


def test_a_grammar_that_ended_its_process_is_refused_without_another(client, monkeypatch):
    body = {"prompt": "x", "structured_outputs": {"json": ref_chain(2500)}}
    first = client.post("/v1/completions", json=body)
    monkeypatch.delattr(WorkerPool, "take")
    assert first.status_code == 400 and client.post("/v1/completions", json=body).json() == first.json()


def test_a_call_that_a_stop_string_cuts_short_is_not_reported_as_made(client):
    script = 'SAY<tool_call>\n{"name": "f", "arguments": {"a": "b"}}\n</tool_call>|'
    body = {
        "messages": [{"role": "user", "content": script}],
        "tools": [{"type": "function", "function": {"name": "f"}}],
    }
    for stop, reason in (("b", "stop"), ("</tool_call>", "tool_calls")):
        (choice,) = client.post("/v1/chat/completions", json=body | {"stop": stop}).json()["choices"]
        assert choice["finish_reason"] == reason


def test_the_models_max_new_tokens_is_the_default(client):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "add_special_tokens": True}
    for path, body in (("/v1/completions", {"prompt": "Hi"}), ("/v1/chat/completions", chat)):
        usage = client.post(path, json=body | {"ignore_eos": True}).json()["usage"]
        assert usage["completion_tokens"] == 90


def test_a_broken_template_is_reported_before_the_model_is_read(capsys):
    assert main(["serve", "./no-such-model", "--port", "0", "--chat-template", "{% if %}"]) == 2
    assert "chat template cannot render" in capsys.readouterr().err


def test_a_key_is_stripped_and_a_blank_one_is_refused(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("COMPILED_LLM_API_KEY", "key\n")
    assert ServerConfig().api_keys() == ServerConfig(api_key=" key\n").api_keys() == ["key"]
    monkeypatch.setenv("COMPILED_LLM_API_KEY", "")
    (path := tmp_path / "server.yaml").write_text("api-key:\n")
    for flags, name in (
        ([], "API_KEY"),
        (["--config", str(path)], "api_key"),
        (["--api-key", " "], "api_key"),
    ):
        assert main(["serve", "./no-such-model", "--port", "0", *flags]) == 2
        assert f"{name} is empty" in capsys.readouterr().err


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


def test_the_engine_stops_at_exit_unless_it_was_shut_down(tiny_llama, monkeypatch):
    hooks = []
    monkeypatch.setattr(
        step_thread, "atexit", SimpleNamespace(register=hooks.append, unregister=hooks.remove)
    )
    monkeypatch.setattr(startup, "start_runner", scripted_runner)
    llm = AsyncLLM(AsyncEngineArgs(tiny_llama, optimization_level=0))
    (stop,) = hooks
    stop()
    assert not hooks
    with pytest.raises(step_thread.EngineDeadError, match="shut down"):
        asyncio.run(llm.check_health())
