"""Server processes on loopback."""

import http.client
import json
import re
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path

import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from compiled_llm.server.launch import listen

ROOT = Path(__file__).parents[2]
REAL = [sys.executable, "-m", "compiled_llm"]
SCRIPTED = [sys.executable, "-m", "tests.support.scripted_cli"]
KEY = "sesame"
# The least that each API takes, for a text.
BODIES = {
    "/v1/chat/completions": lambda text: {"messages": user(text)},
    "/v1/responses": lambda text: {"input": text},
    "/v1/messages": lambda text: {"messages": user(text), "max_tokens": 370},
}


def eventually(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def user(text):
    return [{"role": "user", "content": text}]


class Client:
    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{self.port}"
        http_client = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, http_client=http_client
        )

    @cached_property
    def anthropic(self):
        import anthropic

        http_client = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(base_url=self.url, api_key=KEY, max_retries=0, http_client=http_client)

    def complete(self, prompt, **options):
        return self.client.completions.create(model="tiny", prompt=prompt, **{"temperature": 0} | options)

    def chat(self, text, **options):
        return self.client.chat.completions.create(
            model="tiny", messages=user(text), **{"temperature": 0} | options
        )

    def send(self, path, body=None, key=KEY):
        """The open connection. Without a body it is a GET."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, path, body=None, key=KEY):
        with closing(self.send(path, body, key)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        return response.status, json.loads(text) if text.startswith("{") else text

    def metric(self, name, **labels):
        (value,) = (
            sample.value
            for family in text_string_to_metric_families(self.ask("/metrics")[1])
            for sample in family.samples
            if sample.name == f"compiled_llm:{name}" and labels.items() <= sample.labels.items()
        )
        return value

    def is_idle(self):
        return not any(
            map(self.metric, ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"))
        )


class Server(Client):
    def __init__(self, process, log, after="Serving"):
        self.process, self.log = process, log
        found = eventually(
            lambda: re.search(rf"{after} .*:(\d+)", log.read_text()) or process.poll() is not None
        )
        assert process.poll() is None, log.read_text()
        super().__init__(int(found[1]))


@contextmanager
def serving_here(app):
    """On a thread of this process."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
    with listen("127.0.0.1", 0) as listener:
        client, thread = (
            Client(listener.getsockname()[1]),
            threading.Thread(target=server.run, args=([listener],)),
        )
        thread.start()
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def serving(command, model, folder, *flags, after="Serving"):
    """`after` is the word in the log to wait for."""
    log = folder / "server.log"
    fixed = ["-O0", "--device", "cpu", "--port", "0", "--api-key", KEY, "--served-model-name", "tiny"]
    with log.open("w") as file:
        process = subprocess.Popen([*command, "serve", model, *fixed, *flags], stderr=file, cwd=ROOT)
    try:
        yield Server(process, log, after)
    finally:
        process.kill()
        process.wait()
