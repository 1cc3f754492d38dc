"""How the Responses and Messages APIs answer requests that they cannot serve."""

import random

import pytest

from tests.support.chat_formats import KINDS, WEATHER
from tests.support.puppets import CONTEXT
from tests.support.servers import BODIES, eventually, user

IMAGE = [{"role": "user", "content": [{"type": "image"}]}]


def test_an_overflow_is_worded_as_clients_expect(puppet):
    server, long = puppet.server, "x" * CONTEXT
    for path, body in (
        *((path, make(long)) for path, make in BODIES.items()),
        ("/v1/completions", {"prompt": long}),
    ):
        status, reply = server.ask(path, body)
        if path == "/v1/messages":
            assert reply["error"]["message"].startswith("prompt is too long: ")
        else:
            assert (reply["error"]["code"], reply["error"]["param"]) == ("context_length_exceeded", *body)
            assert f"This model's maximum context length is {CONTEXT} tokens" in reply["error"]["message"]
        assert status == 400


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        ("/v1/responses", {"input": 5}, "input must be"),
        ("/v1/responses", {"input": []}, "non-empty"),
        ("/v1/responses", {"input": IMAGE}, "input.0: content must be text"),
        ("/v1/responses", {"input": [{"type": "function_call"}]}, "input.0: an item must be"),
        ("/v1/responses", {"tools": [{"type": "file_search"}]}, "file_search"),
        ("/v1/responses", {"tools": [{"type": "function", "name": "a b"}]}, "tools.0.name"),
        ("/v1/responses", {"tool_choice": {"type": "function", "name": "f"}}, "not among the tools"),
        ("/v1/responses", {"background": True}, "background"),
        ("/v1/responses", {"instruction": "a"}, "did you mean 'instructions'"),
        ("/v1/messages", {"max_tokens": None}, "max_tokens"),
        ("/v1/messages", {"messages": IMAGE}, "messages.0"),
        ("/v1/messages", {"messages": [{"role": "tool", "content": "a"}]}, "role"),
        ("/v1/messages", {"system": [5]}, "system"),
        ("/v1/messages", {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "Anthropic's own"),
        ("/v1/messages", {"tools": [{"name": "f", "input_schema": {}}] * 1025}, "at most 1024"),
        ("/v1/responses", {"input": [{"type": "additional_tools", "tools": [{}]}]}, "a tool's type"),
        ("/v1/messages", {"stop_sequences": ["a"] * 65}, "stop_sequences"),
    ],
)
def test_a_bad_request_names_its_cause(puppet, path, fields, message):
    status, reply = puppet.server.ask(path, BODIES[path]("a") | fields)
    assert status == 400 and message in reply["error"]["message"]


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages", "/v1/messages/count_tokens"])
def test_the_limits_and_the_key_answer_in_each_apis_shape(server, path):
    replies = [
        server.ask(path, b"{"),
        server.ask(path, {}, key="wrong"),
        server.ask(path, b" " * (2**20 + 1)),
    ]
    assert [status for status, _ in replies] == [400, 401, 413]
    if path == "/v1/responses":
        assert [reply["error"]["code"] for _, reply in replies] == [400, 401, 413]
    else:
        kinds = ["invalid_request_error", "authentication_error", "request_too_large"]
        assert [(reply["type"], reply["error"]["type"]) for _, reply in replies] == [
            ("error", k) for k in kinds
        ]


def mutated(value, rng):
    """With one value somewhere inside it replaced."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.12:
        return rng.choice([None, True, -1, 1e300, "", "<\ud800>", "string", [], [[]], [{}], {}, {"type": []}])
    copy = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = mutated(value[key], rng)
    return copy


@pytest.mark.parametrize("kind", ["hermes", "qwen_xml", "gemma", "gpt_oss"])
def test_no_damaged_body_is_the_servers_fault(puppet, kind):
    puppet.use(KINDS[kind].template)
    call, text = {"name": "weather", "arguments": "{}"}, [{"type": "text", "text": "a"}]
    turn = {"role": "assistant", "reasoning": "a", "tool_calls": [{"id": "a", "function": call}] * 2}
    items = [
        {"type": "function_call", "call_id": "a", **call},
        {"type": "function_call_output", "call_id": "a", "output": text},
    ]
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    bodies = {
        "/v1/chat/completions": {
            "messages": [*user(text), turn, {"role": "tool", "tool_call_id": "a", "content": "a"}],
            "tools": [{"type": "function", "function": WEATHER}],
            "tool_choice": {"type": "function", "function": {"name": "weather"}},
        },
        "/v1/responses": {
            "input": [*user(text), {"type": "reasoning", "content": text}, *items],
            "tools": [{"type": "function", "strict": True, **WEATHER}],
        },
        "/v1/messages": {
            "messages": [
                {"role": "assistant", "content": [use]},
                *user([{"type": "tool_result", "tool_use_id": "a"}]),
            ],
            "tools": [{"name": "weather", "input_schema": WEATHER["parameters"]}],
            "system": text,
        },
    }
    rng, statuses = random.Random(kind), set()
    for path, body in list(bodies.items()) * 25:
        damaged = {name: mutated(value, rng) if rng.random() < 0.5 else value for name, value in body.items()}
        damaged["max_output_tokens" if path == "/v1/responses" else "max_tokens"] = 1
        statuses.add(status := puppet.server.ask(path, damaged)[0])
        assert status < 500, damaged
    assert statuses == {200, 400}


def test_a_full_queue_refuses_and_clients_that_leave_are_aborted_and_logged(scripted):
    paths = ("/v1/responses", "/v1/messages")
    running = [
        scripted.send(path, BODIES[path]("DAWDLE") | {"stream": path == paths[0], "temperature": 0})
        for path in paths
    ]
    eventually(lambda: scripted.metric("num_requests_running") == 2)
    running.append(scripted.send(paths[0], BODIES[paths[0]]("DAWDLE")))
    eventually(lambda: scripted.metric("num_requests_waiting") == 1)
    status, refusal = scripted.ask(paths[1], BODIES[paths[1]]("one too many"))
    assert (status, refusal["error"]["type"]) == (429, "rate_limit_error")
    for connection in running:
        connection.close()
    eventually(scripted.is_idle)
    eventually(lambda: all(f"POST {path} 499" in scripted.log.read_text() for path in paths))
