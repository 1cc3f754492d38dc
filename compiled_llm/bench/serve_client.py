"""A streaming client that does next to nothing per token, since it may share its cores with the server."""

import http.client
import itertools
import json
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from compiled_llm.bench.workloads import Request

# Every vocabulary has this many tokens, and which ones are sent does not change the speed.
VOCAB_SIZE = 256
# Long enough for a server to compile.
_TIMEOUT_SECONDS = 1800
_GREEDY_STREAM = {
    "temperature": 0,
    "ignore_eos": True,
    "stream": True,
    "stream_options": {"include_usage": True},
}


class Timing(NamedTuple):
    first_token: float
    gaps: list[float]


class Client:
    def __init__(self, base_url: str, api_keys: Sequence[str], model: str | None) -> None:
        self._url = urlsplit(base_url.rstrip("/").removesuffix("/v1"))
        if self._url.scheme not in ("http", "https") or not self._url.hostname:
            raise ValueError(f"base_url must look like http://127.0.0.1:8000; got {base_url!r}")
        self._model = model
        self._headers = {"Content-Type": "application/json"}
        if api_keys:
            self._headers["Authorization"] = f"Bearer {api_keys[0]}"

    def wait_until_ready(self) -> None:
        """Our server holds this request while it starts, and answers once it has."""
        with self._request("GET", "/v1/models", None) as response:
            response.read()

    def stream_all(self, requests: list[Request], num_clients: int | None = None) -> list[Timing]:
        """By default, all at once."""
        with ThreadPoolExecutor(num_clients or len(requests)) as pool:
            return list(pool.map(self._stream, requests))

    def _stream(self, request: Request) -> Timing:
        prompt, max_tokens = request
        body = {"model": self._model, "prompt": prompt, "max_tokens": max_tokens, **_GREEDY_STREAM}
        start = time.perf_counter()
        with self._request("POST", "/v1/completions", body) as response:
            lines = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
        events = [(when, json.loads(line.removeprefix(b"data: "))) for when, line in lines]
        last = events[-1][1] if events else {}
        if (last.get("usage") or {}).get("completion_tokens") != max_tokens:
            raise ValueError(f"a stream did not give its {max_tokens} tokens; it ended with {last!r:.300}")
        times = [when for when, event in events if event["choices"]]
        return Timing(times[0] - start, [later - earlier for earlier, later in itertools.pairwise(times)])

    @contextmanager
    def _request(self, method: str, path: str, body: Any) -> Iterator[http.client.HTTPResponse]:
        kind = http.client.HTTPSConnection if self._url.scheme == "https" else http.client.HTTPConnection
        try:
            with closing(kind(self._url.netloc, timeout=_TIMEOUT_SECONDS)) as connection:
                connection.request(method, self._url.path + path, body and json.dumps(body), self._headers)
                response = connection.getresponse()
                if response.status != 200:
                    raise ValueError(f"the server answered {response.status}: {response.read(500)!r}")
                yield response
        except (OSError, http.client.HTTPException) as error:
            raise ValueError(f"no answer from {self._url.geturl()}: {error}") from None
