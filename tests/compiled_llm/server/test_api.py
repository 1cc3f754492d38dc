import json

import pytest

from compiled_llm import CompiledLLM, SamplingParams
from tests.support.servers import user

SAMPLED = {"n": 2, "temperature": 1.0, "seed": 3, "max_tokens": 20}
USAGE = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def offline(tiny_llama):
    with CompiledLLM(tiny_llama, optimization_level=0, dtype="float32", device="cpu") as llm:
        yield llm


def parts_of(chunks, index):
    return [choice for chunk in chunks for choice in chunk.choices if choice.index == index]


def test_completions_equal_the_offline_engine(server, offline):
    prompts, extra = ["Hello", "Goodbye"], {"top_k": 20, "repetition_penalty": 1.3}
    reply = server.complete(prompts, **SAMPLED, extra_body=extra | {"return_token_ids": True})
    outputs = offline.generate(prompts, SamplingParams(**SAMPLED, **extra))
    expected = [(each.text, each.token_ids) for output in outputs for each in output.outputs]
    assert [(choice.text, choice.token_ids) for choice in reply.choices] == expected
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        12,
        sum(len(ids) for _, ids in expected),
    )


def test_chat_with_content_parts_equals_the_offline_engine(server, offline):
    (output,) = offline.chat(user("a\nb"), SamplingParams(temperature=0, max_tokens=9))
    reply = server.chat(
        [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], max_completion_tokens=9
    )
    assert reply.choices[0].message.content == output.outputs[0].text


@pytest.mark.parametrize("echo", [False, True])
def test_joined_completion_deltas_equal_the_whole_reply(server, echo):
    options = SAMPLED | {"echo": echo, "logprobs": 2}
    whole, chunks = (
        server.complete([[5, 6], [7]], **options),
        list(server.complete([[5, 6], [7]], **options, **USAGE)),
    )
    assert len(whole.choices) == 4
    for choice in whole.choices:
        parts = parts_of(chunks, choice.index)
        assert "".join(part.text for part in parts) == choice.text
        assert [each for part in parts for each in part.logprobs.text_offset] == choice.logprobs.text_offset
        assert [part.finish_reason for part in parts if part.finish_reason] == [choice.finish_reason]
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens


def test_joined_chat_deltas_equal_the_whole_reply(server):
    options = SAMPLED | {"logprobs": True, "top_logprobs": 3}
    whole, chunks = server.chat("Hi", **options), list(server.chat("Hi", **options, **USAGE))
    for choice in whole.choices:
        parts = parts_of(chunks, choice.index)
        assert parts[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        streamed = [entry.logprob for part in parts for entry in part.logprobs.content]
        assert streamed == pytest.approx([entry.logprob for entry in choice.logprobs.content], abs=1e-4)
        assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {3}
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens


def test_logprob_bytes_join_into_characters(server):
    reply = server.chat("Hi", logprobs=True, extra_body={"structured_outputs": {"choice": ["é😀\u00ad"]}})
    assert (
        bytes(b for entry in reply.choices[0].logprobs.content for b in entry.bytes).decode()
        == "é😀\u00ad</s>"
    )


def test_echo_scores_the_prompt_without_output(server, offline):
    (output,) = offline.generate("Hello", SamplingParams(prompt_logprobs=0, max_tokens=1))
    expected = [
        table[each].logprob
        for each, table in zip(output.prompt_token_ids, output.prompt_logprobs, strict=True)
        if table
    ]
    reply = server.complete("Hello", echo=True, max_tokens=0, logprobs=1)
    (choice,) = reply.choices
    assert (choice.text, choice.logprobs.tokens, reply.usage.completion_tokens) == ("Hello", list("Hello"), 0)
    assert choice.logprobs.token_logprobs == pytest.approx([None, *expected], abs=1e-4)


def test_a_stop_string_never_leaks_into_a_stream(scripted):
    chunks = list(scripted.complete("SAYxEND!|", stop="END", stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == "x"
    assert (chunks[-1].choices[0].finish_reason, chunks[-1].choices[0].stop_reason) == ("stop", "END")


def test_response_format(server):
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}
    named = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema | {"type": "object"}}}
    assert list(json.loads(server.chat("Hi", response_format=named).choices[0].message.content)) == ["ok"]
    reply = server.chat("Hi", response_format={"type": "json_object"}, max_tokens=2)
    assert reply.choices[0].message.content.startswith("{")


def test_small_routes(server):
    assert [(model.id, model.max_model_len) for model in server.client.models.list()] == [("tiny", 384)]
    tokens = server.ask("/tokenize", {"messages": user("é")})[1]["tokens"]
    assert server.ask("/detokenize", {"tokens": tokens})[1]["prompt"] == "<s>user\né</s><s>assistant\n"
    assert server.ask("/tokenize", {"prompt": "long " * 5000})[1]["count"] == 25000
    assert server.ask("/version")[1]["version"][0].isdigit()


def test_metrics_count_what_was_served(server):
    names = ("prompt_tokens_total", "generation_tokens_total", "time_to_first_token_seconds_count")
    before = list(map(server.metric, names))
    server.complete("four", max_tokens=3, extra_body={"ignore_eos": True})
    assert [
        server.metric(name, model_name="tiny") - old for name, old in zip(names, before, strict=True)
    ] == [4, 3, 1]
    assert server.metric("compile_cache_hit") == 0 < server.metric("ungraphed_steps_total")


def test_prompts_are_logged_only_on_request_and_on_one_line(server, scripted):
    for each in (server, scripted):
        each.complete("private\nINFO forged", max_tokens=1)
    assert "private" not in server.log.read_text()
    assert r"'private\nINFO forged'" in scripted.log.read_text()
