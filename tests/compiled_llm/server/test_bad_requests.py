import pytest

from tests.support.checkpoints import TINY
from tests.support.servers import KEY, user

TOOL = {"type": "function", "function": {"name": "f"}}


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": 5}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": "\ud800"}, "prompt"),
        ({"prompt": ["a"] * 1025, "n": 2}, "prompt"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temprature": 1}, "temprature"),
        ({"max_tokens": "3"}, "max_tokens"),
        ({"n": 129}, "n"),
        ({"best_of": 2}, "best_of"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"stop": ""}, "stop"),
        ({"logprobs": 99}, "logprobs"),
        ({"logit_bias": {"1": 10**400}}, "logit_bias"),
        ({"logit_bias": {"1" * 5000: 1}}, "logit_bias"),
        ({"priority": 1}, "priority"),
        ({"stream_options": {"usage": True}}, "stream_options.usage"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "ignore_eos"),
        (schema_format({"type": "nothing"}), "response_format"),
        (schema_format({"description": "x" * 300_000}), "response_format"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "wizard", "content": "x"}]}, "messages"),
        ({"messages": [{"role": "assistant", "tool_calls": [5]}]}, "messages"),
        ({"messages": user([{"type": "image_url"}])}, "messages"),
        ({"messages": user("x"), "chat_template_kwargs": {"chat_template": "y"}}, "chat_template_kwargs"),
        ({"messages": user("x"), "top_logprobs": 2}, "top_logprobs"),
        ({"messages": user("x"), "tool_choice": "required"}, "tool_choice"),
        ({"messages": user("x"), "tools": [TOOL, TOOL]}, "tools"),
        ({"messages": user("x"), "modalities": ["audio"]}, "modalities.0"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
    ],
)
def test_a_bad_field_is_named(server, fields, param):
    if "messages" in fields:
        status, reply = server.ask("/v1/chat/completions", fields)
    else:
        status, reply = server.ask("/v1/completions", {"prompt": "x"} | fields)
    assert (status, reply["error"]["code"], reply["error"]["param"]) == (400, 400, param)


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v1/completions", b"{", 400, "not valid JSON"),
        ("/v1/completions", b"\xff", 400, "not valid JSON"),
        ("/v1/completions", b"[]", 400, "must be a JSON object"),
        ("/v1/completions", b"[" * 100_000, 400, "nested"),
        ("/v1/completions", b'{"prompt":' + b"[" * 70 + b"]" * 70 + b"}", 400, "nested"),
        ("/v1/completions", b" " * (2**20 + 1), 413, "max_request_bytes"),
        ("/v1/completions", {"prompt": "x", "model": "other"}, 404, "use tiny"),
        ("/v1/completions", None, 405, "Not Allowed"),
        ("/v1/nothing", None, 404, "Not Found"),
        ("/detokenize", {"tokens": [-1]}, 400, "outside the vocabulary"),
    ],
    ids=range(10),
)
def test_a_bad_body_or_route(server, path, body, status, message):
    error = server.ask(path, body)[1]["error"]
    assert error["code"] == status and message in error["message"]


def test_a_chunked_body_is_limited_too(server):
    assert server.ask("/v1/completions", (b" " * 2**18 for _ in range(5)))[0] == 413


def test_bad_ids_and_an_empty_prompt_leave_a_running_request_unchanged(server):
    options = {"max_tokens": 100, "extra_body": {"ignore_eos": True}}
    healthy = server.complete("Healthy", stream=True, **options)
    cases = [{"prompt": ""}]
    for bad in (-1, TINY["vocab_size"]):
        cases += [{"prompt": [bad]}, {"stop_token_ids": [bad]}, {"logit_bias": {bad: 1}}]
    for case in cases:
        status, reply = server.ask("/v1/completions", {"prompt": "x"} | case)
        assert (status, [reply["error"]["param"]]) == (400, list(case))
    streamed = "".join(chunk.choices[0].text for chunk in healthy)
    assert streamed == server.complete("Healthy", **options).choices[0].text


@pytest.mark.parametrize("key", [None, "wrong", KEY + "é"])
def test_the_key_guards_everything_but_health(server, key):
    for path in (
        "/v1/models",
        "/v1/completions",
        "/tokenize",
        "/metrics",
        "/version",
        "/health/",
        "/nothing",
    ):
        assert server.ask(path, key=key)[1]["error"]["code"] == 401
    assert server.ask("/health", key=key)[0] == 200
    assert KEY not in server.log.read_text()
