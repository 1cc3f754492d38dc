import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from tests.support.servers import REAL, eventually, serving, user

MALFORMED = [b"{", {"prompt": ""}, {"prompt": [-1]}, {"prompt": "x", "n": 10**6}, {"prompt": "x", "stop": 5}]


def act(server, index):
    """Returns what the client did, and the status that it got."""
    rng = random.Random(index)
    text = "shared prefix " * rng.randrange(3) + str(rng.random())
    body = {"max_tokens": rng.randint(4, 24), "stream": rng.random() < 0.5}
    if index % 10 == 0:
        return "malformed", server.ask("/v1/completions", rng.choice(MALFORMED))[0]
    if index % 10 == 1:
        with closing(
            server.send("/v1/completions", body | {"prompt": text, "max_tokens": 200})
        ) as connection:
            if body["stream"]:
                connection.getresponse().readline()
        return "left", None
    if index % 10 == 2:
        body["structured_outputs"] = {"regex": "[a-z]{3,9}"}
    path, prompt = rng.choice(
        [("/v1/completions", {"prompt": text}), ("/v1/chat/completions", {"messages": user(text)})]
    )
    status, reply = server.ask(path, body | prompt)
    if body["stream"]:
        assert reply.endswith("data: [DONE]\n\n") and 'data: {"error"' not in reply
    return "served", status


@pytest.mark.slow
def test_2000_requests_from_64_clients(tiny_llama, tmp_path):
    flags = ["--num-gpu-blocks-override", "48", "--block-size", "16"]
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
