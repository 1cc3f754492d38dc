"""Images on the three APIs, in batches and on the command line."""

import io
import json
import subprocess
import threading
from contextlib import closing

import pytest

from compiled_llm import AsyncEngineArgs, SamplingParams
from compiled_llm.cli.main import main
from compiled_llm.config.server import ServerConfig
from compiled_llm.images import sources
from compiled_llm.server.app import create_app
from compiled_llm.server.frontend import Frontend
from tests.support.engines import start
from tests.support.marks import slow
from tests.support.servers import REAL, ROOT, serving_here
from tests.support.vision import IMAGE_TOKEN, asking, data_url, file_of, picture

QUESTION, URLS = "What is it?", [data_url(picture(seed)) for seed in (1, 2)]
OPTIONS = {"optimization_level": 0, "dtype": "float32", "max_model_len": 200, "device": "cpu"}
FLAGS = ["-O0", "--dtype", "float32", "--max-model-len", "200", "--device", "cpu"]


def bodies(url, **more):
    """By route."""
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    parts = {
        "/v1/chat/completions": {"type": "image_url", "image_url": {"url": url, "detail": "auto"}},
        "/v1/responses": {"type": "input_image", "image_url": url, "detail": "auto"},
        "/v1/messages": {"type": "image", "source": source if "," in url else {"type": "url", "url": url}},
    }
    made = {}
    for path, part in parts.items():
        key, limit = ("input", "max_output_tokens") if "responses" in path else ("messages", "max_tokens")
        message = {"role": "user", "content": [part, {"type": "text", "text": QUESTION}]}
        made[path] = {key: [message], limit: 12, "temperature": 0, **more}
    return made


def text_of(reply):
    if "choices" in reply:
        return reply["choices"][0]["message"]["content"]
    return (reply["output"][0] if "output" in reply else reply)["content"][0]["text"]


@pytest.fixture(scope="module")
def model(vision_model):
    return vision_model("gemma3")


@pytest.fixture(scope="module")
def expected(model):
    with start(model, **OPTIONS) as llm:
        conversations = [asking(picture(seed), QUESTION) for seed in (1, 2)]
        outputs = llm.chat(conversations, SamplingParams(temperature=0, max_tokens=12), use_tqdm=False)
    assert outputs[0].outputs[0].text != outputs[1].outputs[0].text
    return [each.outputs[0].text for each in outputs]


@pytest.fixture(scope="module")
def server(model):
    frontend = Frontend(AsyncEngineArgs(model, served_model_name=["tiny"], **OPTIONS))
    with frontend.llm, serving_here(create_app(frontend, None, ServerConfig())) as server:
        yield server


def test_every_api_answers_about_each_picture(server, expected):
    for url, text in zip(URLS, expected, strict=True):
        for path, body in bodies(url).items():
            status, reply = server.ask(path, body)
            assert status == 200 and text_of(reply).strip() == text.strip(), reply


def test_counts_include_the_tokens_of_images(server):
    chat, _, messages = bodies(URLS[0]).values()
    tokens = server.ask("/tokenize", {"messages": chat["messages"]})[1]["tokens"]
    assert tokens.count(IMAGE_TOKEN) == 25
    assert server.ask("/v1/chat/completions", chat)[1]["usage"]["prompt_tokens"] == len(tokens)
    assert server.ask("/v1/messages/count_tokens", messages)[1]["input_tokens"] == len(tokens)


def test_a_tool_may_give_an_image(server):
    def count(path, key, item):
        status, reply = server.ask(path, bodies(URLS[0])[path] | {key: [item]})
        assert status == 200, reply
        return reply["usage"]["input_tokens"] + (reply["usage"].get("cache_read_input_tokens") or 0)

    _, responses, messages = bodies(URLS[0]).values()
    output, content = responses["input"][0]["content"], messages["messages"][0]["content"]
    counts = []
    for first in (0, 1):
        item = {"type": "function_call_output", "call_id": "a", "output": output[first:]}
        result = {"type": "tool_result", "tool_use_id": "a", "content": content[first:]}
        counts.append(count("/v1/responses", "input", item))
        assert count("/v1/messages", "messages", {"role": "user", "content": [result]}) == counts[-1]
    assert 25 < counts[0] - counts[1] < 35


def test_truncation_drops_whole_turns_with_their_pictures(server, expected):
    old, new = (bodies(url)["/v1/responses"] for url in URLS)
    turn = [*old["input"], {"role": "assistant", "content": "A" * 120}]
    status, reply = server.ask(
        "/v1/responses", new | {"input": turn * 9 + new["input"], "truncation": "auto"}
    )
    assert status == 200 and text_of(reply).strip() == expected[1].strip()


@pytest.mark.parametrize(
    ("url", "more", "message"),
    [
        (URLS[0][:200], {}, "damaged"),
        ("file:///a.png", {}, "--allowed-local-media-path"),
        ("http://127.0.0.1:9/a.png", {}, "--allowed-media-domains"),
        (URLS[0], {"truncate_prompt_tokens": 30}, "cannot cut a prompt that has images"),
        (URLS[0], {"mm_processor_kwargs": {"do_resize": False}}, "cannot set 'do_resize'"),
    ],
    ids=range(5),
)
def test_every_api_refuses_with_400(server, url, more, message):
    for path, body in bodies(url, **more).items():
        status, reply = server.ask(path, body)
        assert status == 400 and message in reply["error"]["message"]


def test_text_is_answered_while_images_are_slow_to_come(server, monkeypatch):
    arrived, gate, data = threading.Semaphore(0), threading.Event(), file_of(picture(1))

    def slowly(*_):
        arrived.release()
        gate.wait()
        return data

    monkeypatch.setattr(sources, "read_source", slowly)
    # More than the event loop has threads on a small machine.
    waiting = [server.send(path, body) for path, body in bodies(URLS[0]).items() for _ in range(4)]
    try:
        assert all(arrived.acquire(timeout=60) for _ in waiting)
        assert server.chat("Text alone.", max_tokens=1).usage.completion_tokens == 1
    finally:
        gate.set()
    for connection in waiting:
        with closing(connection):
            assert connection.getresponse().status == 200


def test_a_client_cannot_name_a_file_in_any_other_way(server, tmp_path):
    (path := tmp_path / "a.png").write_bytes(file_of(picture(1)))
    for key in ("path", "url", "image", "image_pil", "image_url"):
        message = {"role": "user", "content": [{"type": "image", key: str(path)}]}
        assert server.ask("/v1/chat/completions", {"messages": [message]})[0] == 400


@pytest.mark.parametrize("replicas", [1, slow(2)])
def test_a_batch_takes_images(model, expected, tmp_path, replicas):
    (tmp_path / "a.png").write_bytes(file_of(picture(2)))
    urls = [URLS[0], (tmp_path / "a.png").as_uri()]
    lines = [
        {"custom_id": str(number), "url": "/v1/chat/completions", "body": bodies(url)["/v1/chat/completions"]}
        for number, url in enumerate(urls)
    ]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = [
        *FLAGS,
        "--allowed-local-media-path",
        str(tmp_path),
        "-i",
        str(source),
        "-o",
        str(tmp_path / "out"),
    ]
    if replicas == 1:
        main(["run-batch", model, *flags])
    else:
        subprocess.run([*REAL, "run-batch", model, *flags, "--data-parallel-size", "2"], check=True, cwd=ROOT)
    results = sorted(
        map(json.loads, (tmp_path / "out").read_text().splitlines()), key=lambda each: each["custom_id"]
    )
    assert [text_of(each["response"]["body"]).strip() for each in results] == [x.strip() for x in expected]


def test_the_commands_take_files(model, expected, tmp_path, capsys, monkeypatch):
    for seed in (1, 2):
        picture(seed).save(tmp_path / f"{seed}.png")
    flags = [model, *FLAGS, "--temperature", "0", "--max-tokens", "12", "--image", str(tmp_path / "1.png")]
    main(["generate", *flags, "--prompt", QUESTION])
    monkeypatch.setattr(
        "sys.stdin", io.StringIO(f"{QUESTION}\n/reset\n/image {tmp_path}/2.png\n{QUESTION}\n")
    )
    main(["chat", *flags])
    assert capsys.readouterr().out == "".join(f"{expected[index]}\n" for index in (0, 0, 1))
