import asyncio
import json
import random
import threading

import pytest

from compiled_llm.server import large_json, limits, transport
from compiled_llm.server.errors import ApiError
from compiled_llm.server.openai import replies
from compiled_llm.server.openai.handlers import complete
from compiled_llm.server.service import EngineService
from tests.support.servers import user

PATH = "/v1/completions"


def respond(frontend, path, body):
    """The replies or chunks, and the messages that carried them."""
    sent = []

    async def send(message):
        sent.append(message)

    asyncio.run(EngineService(frontend).respond(path, json.dumps(body).encode(), send))
    data = b"".join(message["body"] for message in sent[1:])
    assert [bool(message.get("more_body")) for message in sent[1:]] == [True] * (len(sent) - 2) + [False]
    if body.get("stream"):
        return [json.loads(event.removeprefix(b"data: ")) for event in data.split(b"\n\n")[:-2]], sent
    assert int(dict(sent[0]["headers"])[b"content-length"]) == len(data)
    return [json.loads(data)], sent


def random_value(rng, depth):
    size = rng.choice([0, 1, 2, 9])
    if depth == 0 or rng.random() < 0.2:
        return rng.choice([None, True, -0.5, 7, '"é\ud83d😀\\' * size * 30])
    items = [random_value(rng, depth - 1) for _ in range(size)]
    return rng.choice([items, items * 2, dict(enumerate(items)), {f'"{i}': x for i, x in enumerate(items)}])


@pytest.mark.parametrize("encoder", [large_json.COMPACT, json.JSONEncoder()])
def test_the_pieces_make_up_the_same_json(encoder, monkeypatch):
    monkeypatch.setattr(large_json, "SMALL", 4)
    rng = random.Random(0)
    for value in (random_value(rng, 3) for _ in range(60)):
        assert b"".join(large_json.Writer(encoder).pieces(value)).decode() == encoder.encode(value)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (PATH, {"prompt": "a" * 200, "prompt_logprobs": 20, "n": 2}),
        (PATH, {"prompt": "a" * 200, "prompt_logprobs": 20, "n": 2, "stream": True}),
        (PATH, {"prompt": "a" * 200, "echo": True, "logprobs": 20, "n": 2}),
        (PATH, {"prompt": ["a" * 100] * 4, "return_token_ids": True, "n": 16}),
        (
            "/v1/chat/completions",
            {"messages": user("a"), "logprobs": True, "top_logprobs": 20, "max_tokens": 40},
        ),
        ("/tokenize", {"prompt": "a" * 20_000}),
    ],
)
def test_a_large_reply_is_made_off_the_loop_in_short_calls(frontend, monkeypatch, path, body):
    if path != "/tokenize":
        body = {"max_tokens": 1, "seed": 0, "ignore_eos": True} | body
    builders, lengths = set(), {}
    choices, encode = replies.ChoicesReply._choices, large_json.COMPACT.encode

    def watched_choices(reply, output):
        builders.add(threading.current_thread())
        yield from choices(reply, output)

    def watched_encode(value):
        text = encode(value)
        lengths.setdefault(threading.current_thread(), []).append(len(text))
        return text

    monkeypatch.setattr(replies.ChoicesReply, "_choices", watched_choices)
    monkeypatch.setattr(large_json.COMPACT, "encode", watched_encode)
    large, _ = respond(frontend, path, body)
    assert lengths and threading.current_thread() not in {*builders, *lengths}
    assert max(map(max, lengths.values())) < 32 * large_json.SMALL

    for module in (large_json, replies):
        monkeypatch.setattr(module, "SMALL", 10**9)
    small, _ = respond(frontend, path, body)
    assert threading.current_thread() in lengths
    for name in ("choices", "tokens"):
        assert [each.get(name) for each in large] == [each.get(name) for each in small]


def test_a_small_reply_takes_no_thread_and_one_message(frontend, monkeypatch):
    monkeypatch.setattr(large_json, "_threads", "no executor")
    _, sent = respond(frontend, PATH, {"prompt": "abc", "max_tokens": 4, "echo": True, "logprobs": 5})
    assert len(sent) == 2


def test_choices_share_the_bytes_of_their_prompts_scores(frontend, monkeypatch):
    body = {"prompt": ["a" * 100, "b" * 99], "prompt_logprobs": 20, "max_tokens": 1, "n": 8}
    reply = asyncio.run(EngineService(frontend).answer(PATH, body))
    lengths = [len(choice["prompt_logprobs"]) for choice in reply["choices"]]
    assert lengths == [lengths[0]] * 8 + [lengths[0] - 1] * 8
    pieces = asyncio.run(large_json.encode(reply))
    assert sum({id(piece): len(piece) for piece in pieces}.values()) < sum(map(len, pieces)) / 7

    monkeypatch.setattr(transport, "_MESSAGE_BYTES", 10_000)
    _, sent = respond(frontend, PATH, body)
    assert max(len(message["body"]) for message in sent[1:]) < 10_000 + max(map(len, pieces))


def test_every_choice_has_the_echo_and_offsets_after_it(frontend):
    body = {"prompt": ["SAYok|", " SAYno|"], "echo": True, "logprobs": 0, "n": 2, "max_tokens": 2}
    (reply,), _ = respond(frontend, PATH, body | {"add_special_tokens": False})
    assert [choice["text"] for choice in reply["choices"]] == ["SAYok|ok"] * 2 + [" SAYno|no"] * 2
    for choice in reply["choices"]:
        assert choice["logprobs"]["tokens"] == list(choice["text"])
        assert choice["logprobs"]["text_offset"] == list(range(len(choice["text"])))


@pytest.mark.parametrize(
    ("fields", "entries"),
    [({"prompt_logprobs": 4}, 300), ({"echo": True, "logprobs": 1}, 120), ({"echo": True}, 60)],
)
def test_a_reply_past_the_limit_is_refused_before_it_is_computed(frontend, monkeypatch, fields, entries):
    body = {"prompt": [[9] * 10] * 2, "n": 3} | fields
    monkeypatch.setattr(limits, "MAX_PROMPT_ENTRIES", entries)
    complete(frontend, body, 0)
    monkeypatch.setattr(limits, "MAX_PROMPT_ENTRIES", entries - 1)
    with pytest.raises(ApiError, match=f"would hold {entries} ") as refusal:
        complete(frontend, body, 0)
    assert refusal.value.status == 400
