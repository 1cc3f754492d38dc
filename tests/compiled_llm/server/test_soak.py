import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from tests.support.servers import REAL, eventually, serving, user

MALFORMED = [b"{", {"prompt": ""}, {"prompt": [-1]}, {"prompt": "x", "n": 10**6}, {"prompt": "x", "stop": 5}]
OTHERS = [("/v1/messages/count_tokens", {"messages": user("a")}), ("/v1/models/tiny",), ("/openapi.json",)]
EXTRAS = {
    "/v1/completions": {"structured_outputs": {"regex": "[a-z]{3,9}"}},
    "/v1/chat/completions": {"structured_outputs": {"regex": "[a-z]{3,9}"}},
    "/v1/responses": {"tools": [{"type": "function", "name": "f"}], "tool_choice": "required"},
    "/v1/messages": {"tools": [{"name": "f", "input_schema": {}}], "tool_choice": {"type": "any"}},
}
ENDINGS = dict.fromkeys(EXTRAS, "data: [DONE]") | {
    "/v1/responses": '"total_tokens"',
    "/v1/messages": "message_stop",
}


def act(server, index):
    """Returns what the client did, and the status that it got."""
    rng = random.Random(index)
    text = "shared prefix " * rng.randrange(3) + str(rng.random())
    prompts = {"/v1/completions": {"prompt": text}, "/v1/responses": {"input": text}}
    prompts |= {path: {"messages": user(text)} for path in ("/v1/chat/completions", "/v1/messages")}
    path = rng.choice(list(prompts))
    limit = "max_output_tokens" if path == "/v1/responses" else "max_tokens"
    body = prompts[path] | {limit: rng.randint(4, 24), "stream": rng.random() < 0.5}
    if index % 10 == 0:
        return "malformed", server.ask(rng.choice(list(prompts)), rng.choice(MALFORMED))[0]
    if index % 10 == 1:
        with closing(server.send(path, body | {limit: 200})) as connection:
            if body["stream"]:
                connection.getresponse().readline()
        return "left", None
    if index % 10 == 2:
        body |= EXTRAS[path]
    if index % 10 == 3:
        return "served", server.ask(*rng.choice(OTHERS))[0]
    if index % 100 == 4:
        return "served", server.ask("/reset_prefix_cache", {})[0]
    status, reply = server.ask(path, body)
    if body["stream"]:
        assert ENDINGS[path] in reply and '"error":{' not in reply
    elif path == "/v1/responses" and "tools" not in body:
        assert server.ask(path, body | {"previous_response_id": reply["id"]})[0] == 200
    return "served", status


@pytest.mark.slow
def test_2000_requests_from_64_clients(tiny_llama, tmp_path):
    flags = ["--num-gpu-blocks-override", "48", "--block-size", "16", "--enable-admin-routes"]
    # The store fills within the first requests, and must then grow no further.
    flags += ["--max-stored-response-bytes", "100k"]
    with serving(REAL, tiny_llama, tmp_path, *flags) as server, ThreadPoolExecutor(64) as pool:
        outcomes, memory = Counter(), []
        for first in range(0, 2000, 500):
            outcomes.update(
                pool.map(lambda index: act(server, index), range(first, first + 500), timeout=600)
            )
            eventually(server.is_idle)
            memory.append(psutil.Process(server.process.pid).memory_info().rss / 2**20)
        preemptions = server.metric("num_preemptions_total")
        print(f"{preemptions:.0f} preemptions; resident MiB after each 500 requests: {memory}")
        assert outcomes == {("served", 200): 1600, ("malformed", 400): 200, ("left", None): 200}
        assert preemptions > 0
        assert memory[-1] - memory[1] < 10
        assert "Traceback" not in server.log.read_text()
