"""The Responses and Messages APIs, and that all APIs give the same."""

import asyncio
import json
import os
import subprocess
from pathlib import Path

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from compiled_llm.server.service import EngineService
from tests.support.chat_formats import ARGUMENTS, BOTH, HERMES, KINDS, NOW, WEATHER
from tests.support.puppets import CONTEXT
from tests.support.servers import BODIES, KEY, ROOT, user

CALLING = KINDS["hermes"].thoughts + KINDS["hermes"].text + KINDS["hermes"].calls
SYSTEM, QUESTION = "Be brief.", "Weather?"


def chat_loop(server, streams):
    history = [{"role": "system", "content": SYSTEM}, *user(QUESTION)]
    options = {
        "model": "tiny",
        "messages": history,
        "tools": [{"type": "function", "function": f} for f in (WEATHER, NOW)],
    }
    for _ in range(2):
        if streams:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in server.client.chat.completions.create(stream=True, **options):
                state.handle_chunk(chunk)
            message = state.current_completion_snapshot.choices[0].message
        else:
            message = server.client.chat.completions.create(**options).choices[0].message
        calls = message.tool_calls or []
        yield (
            getattr(message, "reasoning", ""),
            message.content,
            [(c.function.name, json.loads(c.function.arguments)) for c in calls],
        )
        plain = [
            {
                "id": c.id,
                "type": "function",
                "function": {"name": c.function.name, "arguments": c.function.arguments},
            }
            for c in calls
        ]
        history.append(message.model_dump(include={"role", "content", "reasoning"}) | {"tool_calls": plain})
        history += [{"role": "tool", "tool_call_id": call.id, "content": "Sunny"} for call in calls]


def responses_loop(server, streams, stores=False):
    options = {"model": "tiny", "instructions": SYSTEM, "input": user(QUESTION), "store": stores}
    options["tools"] = [{"type": "function", **each} for each in (WEATHER, NOW)]
    for _ in range(2):
        if streams:
            with server.client.responses.stream(**options) as stream:
                response = stream.get_final_response()
        else:
            response = server.client.responses.create(**options)
        calls = [item for item in response.output if item.type == "function_call"]
        thoughts = "".join(item.content[0].text for item in response.output if item.type == "reasoning")
        yield thoughts, response.output_text, [(call.name, json.loads(call.arguments)) for call in calls]
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"} for call in calls
        ]
        if stores:
            options |= {"previous_response_id": response.id, "input": results}
        else:
            options["input"] += [*response.output, *results]


def messages_loop(server, streams):
    history = user(QUESTION)
    options = {
        "model": "tiny",
        "max_tokens": 400,
        "system": [{"type": "text", "text": SYSTEM}],
        "messages": history,
    }
    options["tools"] = [
        {"name": "weather", "description": WEATHER["description"], "input_schema": WEATHER["parameters"]},
        {"name": "now", "input_schema": {}},
    ]
    for reason in ("tool_use", "end_turn"):
        if streams:
            with server.anthropic.messages.stream(**options) as stream:
                message = stream.get_final_message()
        else:
            message = server.anthropic.messages.create(**options)
        assert message.stop_reason == reason
        calls = [block for block in message.content if block.type == "tool_use"]
        texts = (
            "".join(getattr(block, kind, "") for block in message.content) for kind in ("thinking", "text")
        )
        yield *texts, [(call.name, call.input) for call in calls]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"} for call in calls]
        history += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
def test_the_official_clients_finish_a_tool_loop_with_the_same_prompts_and_text(puppet):
    for loop in (chat_loop, responses_loop, lambda *each: responses_loop(*each, stores=True), messages_loop):
        for streams in (False, True):
            puppet.says(CALLING, "Fine \u2600.")
            assert list(loop(puppet.server, streams)) == [("hm", "Sure.", BOTH), ("", "Fine \u2600.", [])]
    # Anthropic's tools must have a schema.
    prompts = [prompt.replace(', "parameters": {}', "") for prompt in puppet.prompts]
    assert prompts == prompts[:2] * 8
    assert "<think>hm</think>Sure." + KINDS["hermes"].calls in prompts[1]


def test_a_real_model_gives_the_same_text_on_every_api(server):
    text = server.chat("Hi", max_tokens=12).choices[0].message.content
    response = server.client.responses.create(model="tiny", input="Hi", max_output_tokens=12, temperature=0)
    options = {"model": "tiny", "messages": user("Hi")}
    message = server.anthropic.messages.create(max_tokens=12, extra_body={"temperature": 0}, **options)
    assert text and response.output_text == message.content[0].text == text
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 12)
    counted = server.anthropic.messages.count_tokens(**options).input_tokens
    assert (
        counted
        == response.usage.input_tokens
        == message.usage.input_tokens + message.usage.cache_read_input_tokens
    )


def events_of(text):
    events = []
    for event in text.removesuffix("\n\n").split("\n\n"):
        name, data = event.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def names_of(events):
    names = [event["type"].removeprefix("response.") for event in events]
    return " ".join(name for name, before in zip(names, ["", *names], strict=False) if name != before)


def test_a_request_like_codexs(puppet):
    function = {"type": "function", "name": "now", "strict": False, "parameters": {"type": "object"}}
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    body = {
        "instructions": SYSTEM,
        "input": [
            {"type": "message", "role": role, "content": [{"type": "input_text", "text": "a"}]}
            for role in ("developer", "user", "user")
        ],
        "tools": [
            {"type": "custom", "name": "patch", "format": grammar},
            {"type": "namespace", "name": "mcp__clock", "description": "", "tools": [function]},
            {"type": "web_search", "external_web_access": False},
        ],
        "reasoning": {"effort": "high", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "text": {"verbosity": "low"},
        "store": False,
        "stream": True,
        "prompt_cache_key": "k",
        "client_metadata": {"a": "b"},
    }
    puppet.use("{{ reasoning_effort }} {{ enable_thinking }}" + HERMES)
    calls = [{"name": "patch", "arguments": {"input": "a\nb"}}, {"name": "mcp__clock__now", "arguments": {}}]
    written = "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)
    puppet.says(f"<think>hm</think>So{written}", "Done")
    events = events_of(puppet.server.ask("/v1/responses", body)[1])
    assert puppet.prompts[0].startswith("high True") and "web_search" not in puppet.prompts[0]

    text = "output_item.added content_part.added {0}.delta {0}.done content_part.done output_item.done "
    call = "output_item.added {0}.delta {0}.done output_item.done "
    items = text.format("reasoning_text") + text.format("output_text") + call.format("custom_tool_call_input")
    assert names_of(events) == f"created in_progress {items}{call.format('function_call_arguments')}completed"
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    response = events[-1]["response"]
    assert response["output"] == [event["item"] for event in events if event["type"].endswith("item.done")]
    assert response["usage"]["output_tokens_details"] == {"reasoning_tokens": 4}
    _, _, patch, now = response["output"]
    assert (patch["input"], now["name"], now["namespace"]) == ("a\nb", "now", "mcp__clock")

    body["input"] += [
        *response["output"],
        {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "ok"},
    ]
    assert puppet.server.ask("/v1/responses", body)[0] == 200 and written in puppet.prompts[1]


def test_a_request_like_claude_codes(puppet):
    cached = {"cache_control": {"type": "ephemeral"}}
    schema = {"$schema": "http://json-schema.org/draft-07/schema#"} | WEATHER["parameters"]
    body = {
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cch=1;"},
            {"type": "text", "text": SYSTEM} | cached,
        ],
        "messages": [{"role": "user", "content": [{"type": "text", "text": QUESTION} | cached]}],
        "tools": [{"name": "weather", "input_schema": schema} | cached],
        "thinking": {"type": "enabled", "budget_tokens": 31999},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "max_tokens": 32000,
        "metadata": {"user_id": "u"},
        "output_config": {"effort": "high"},
        "stream": True,
    }
    puppet.says(CALLING)
    events = events_of(puppet.server.ask("/v1/messages?beta=true", body)[1])
    block = "content_block_start content_block_delta content_block_stop "
    assert names_of(events) == f"message_start {block * 4}message_delta message_stop"
    for event in events:
        pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python(event)
    assert json.dumps(ARGUMENTS) in [event.get("delta", {}).get("partial_json") for event in events]
    assert f"<s>system\n{SYSTEM}</s>" in puppet.prompts[0]


def test_tools_among_the_items(puppet):
    def adding(description):
        group = [{"type": "custom", "name": "run", "description": description}]
        tools = [{"type": "namespace", "name": "functions", "tools": group}]
        return {"type": "additional_tools", "role": "developer", "tools": tools}

    puppet.says('<tool_call>{"name": "run", "arguments": {"input": "ls"}}</tool_call>')
    items = [adding("Earlier"), *user("a"), adding("Later")]
    (call,) = puppet.server.client.responses.create(model="tiny", input=items).output
    assert (call.type, call.namespace, call.name, call.input) == (
        "custom_tool_call",
        "functions",
        "run",
        "ls",
    )
    assert "Later" in puppet.prompts[0] and "Earlier" not in puppet.prompts[0]


def test_an_image_from_a_tool_does_not_end_a_session(puppet):
    text = {"type": "text", "text": "Saved."}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text, {"type": "image"}]}
    output = {"type": "function_call_output", "call_id": "a", "output": [text, {"type": "input_image"}]}
    puppet.server.anthropic.messages.create(model="tiny", max_tokens=1, messages=user([result]))
    puppet.server.client.responses.create(model="tiny", max_output_tokens=1, input=[output])
    first, second = puppet.prompts
    assert first == second and "Saved.\n[An image or a file was left out" in first


def test_a_system_text_loses_only_its_billing_line(puppet):
    system = f"x-anthropic-billing-header: cch=1;\n{SYSTEM}"
    puppet.server.anthropic.messages.create(model="tiny", max_tokens=1, system=system, messages=user("a"))
    assert puppet.prompts[0].startswith(f"<s>system\n{SYSTEM}</s>")


@pytest.mark.parametrize("arguments", ['{"input": "rm -r /tmp/"x""}', '{"input": "rm -r /tmp/'])
def test_a_broken_call_never_passes_for_a_shorter_one(puppet, arguments):
    puppet.says(*['<tool_call>{"name": "run", "arguments": ' + arguments] * 2)
    tool = {"name": "run", "input_schema": {}}
    with puppet.server.anthropic.messages.stream(
        model="tiny", max_tokens=99, messages=user("a"), tools=[tool]
    ) as stream:
        pieces = [event.partial_json for event in stream if event.type == "input_json"]
        assert stream.get_final_message().content[0].input == {"arguments": arguments}
    # The stream does not fall silent while the input is held back.
    assert pieces[0] == ""
    tool = {"type": "custom", "name": "run"}
    with puppet.server.client.responses.stream(model="tiny", input="a", tools=[tool]) as stream:
        pieces = [event.delta for event in stream if event.type.endswith("input.delta")]
    assert pieces[0] == "" and "".join(pieces) == arguments


def test_a_streamed_response_overflows_with_the_event_that_codex_reads(puppet):
    body = {"model": "tiny", "input": "x" * CONTEXT, "stream": True}
    events = events_of(puppet.server.ask("/v1/responses", body)[1])
    assert names_of(events) == "created error failed"
    assert [event["sequence_number"] for event in events] == [0, 1, 2]
    assert events[-1]["response"]["error"]["code"] == "context_length_exceeded"
    with pytest.raises(openai.APIError, match="maximum context length"):
        list(puppet.server.client.responses.create(**body))


def test_a_message_to_continue_must_fit_even_if_the_prompt_is_truncated(puppet):
    body = {"messages": [*user("a"), {"role": "assistant", "content": "x" * CONTEXT}], "max_tokens": 1}
    status, reply = puppet.server.ask("/v1/messages", body | {"truncate_prompt_tokens": 9})
    assert status == 400 and "the reply that the prompt begins" in reply["error"]["message"]


def test_a_message_can_be_begun_stopped_and_held_to_a_form(puppet):
    def create(*messages, **options):
        return puppet.server.anthropic.messages.create(
            model="tiny", max_tokens=99, messages=[*user("a"), *messages], **options
        )

    puppet.says(" is so. And", "no")
    message = create({"role": "assistant", "content": "It"}, stop_sequences=["."])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
        " is so",
        "stop_sequence",
        ".",
    )
    assert puppet.prompts[0].endswith("assistant\nIt")
    puppet.use(HERMES, reasoning_parser="none")
    form = {"type": "json_schema", "schema": {"const": [1]}}
    assert create(output_config={"format": form}).content[0].text == "[1]"
    response = puppet.server.client.responses.create(
        model="tiny", input="a", text={"format": form | {"name": "x"}}
    )
    assert response.output_text == "[1]"
    forced = create(tools=[{"name": "f", "input_schema": {}}], tool_choice={"type": "tool", "name": "f"})
    assert [(block.name, block.input) for block in forced.content] == [("f", {})]


def test_stored_responses_are_bounded_and_each_keys_own(puppet):
    server, responses = puppet.server, puppet.server.client.responses
    puppet.says("One")
    first = responses.create(model="tiny", input="a", instructions="Only now")
    assert responses.retrieve(first.id) == first
    continuing = {"previous_response_id": first.id, "input": "b", "max_output_tokens": 1}
    referring = {
        "input": [*user("a"), {"type": "item_reference", "id": first.output[0].id}, *user("b")],
        "max_output_tokens": 1,
    }
    untyped = referring | {"input": [*user("a"), {"id": first.output[0].id}, *user("b")]}
    for body in (continuing, referring, untyped):
        assert [server.ask("/v1/responses", body, key)[0] for key in (KEY, "second")] == [200, 404]
        assert puppet.prompts[-1] == "<s>user\na</s><s>assistant\nOne</s><s>user\nb</s><s>assistant\n"
    assert server.ask(f"/v1/responses/{first.id}", key="second")[0] == 404

    def fill(key):
        return [
            server.ask("/v1/responses", {"input": "x" * 3000, "max_output_tokens": 1}, key)[1]["id"]
            for _ in range(10)
        ]

    fill("second")
    responses.retrieve(first.id)
    last = fill(KEY)[-1]
    assert server.ask("/v1/responses", continuing)[1]["error"]["code"] == "previous_response_not_found"
    responses.delete(last)
    unstored = responses.create(model="tiny", input="a", store=False, max_output_tokens=1).id
    assert [server.ask(f"/v1/responses/{each}")[0] for each in (last, unstored)] == [404, 404]


def test_a_batch_line_may_use_either_api_but_continues_nothing(puppet):
    def answer(path, **fields):
        return asyncio.run(EngineService(puppet.frontend).answer(path, BODIES[path]("a") | fields))

    puppet.says("b", "c")
    assert answer("/v1/responses")["output"][0]["content"][0]["text"] == "b"
    assert answer("/v1/messages")["content"] == [{"type": "text", "text": "c"}]
    assert answer("/v1/responses", previous_response_id="resp_a").param == "previous_response_id"


def test_truncation(puppet):
    server, turns = (
        puppet.server,
        [{"role": "system", "content": "s"}, *user("x" * CONTEXT), *user("b"), *user("c")],
    )
    server.client.responses.create(model="tiny", input=turns, truncation="auto", max_output_tokens=1)
    assert puppet.prompts[0] == "<s>system\ns</s><s>user\nb</s><s>user\nc</s><s>assistant\n"
    for count, expected in ((3, 3), (-1, CONTEXT - 2)):
        reply = server.complete(
            "x" * CONTEXT + "abc", max_tokens=2, extra_body={"truncate_prompt_tokens": count}
        )
        assert reply.usage.prompt_tokens == expected and puppet.prompts[-1].endswith("abc")


def test_fields_of_openai_and_vllm(puppet):
    labels = {
        "store": True,
        "prompt_cache_key": "k",
        "service_tier": "auto",
        "modalities": ["text"],
        "verbosity": "low",
    }
    puppet.use("{{ reasoning_effort }} {{ enable_thinking }}" + HERMES, reasoning_parser="none")
    puppet.says("a", "a")
    by_id = {"extra_body": {"return_tokens_as_token_ids": True}, "max_tokens": 1}
    name = f"token_id:{puppet.tokenizer.encode('a')[0]}"
    (choice,) = puppet.server.chat(
        "x", logprobs=True, reasoning_effort="none", top_p=0, **labels, **by_id
    ).choices
    assert choice.logprobs.content[0].token == name and puppet.prompts[0].startswith("none False")
    logprobs = puppet.server.complete("x", logprobs=1, **by_id).choices[0].logprobs
    assert logprobs.tokens == list(logprobs.top_logprobs[0]) == [name]
    named = {"name": "x", "schema": {"type": "array", "uniqueItems": True, "maxItems": 0}, "strict": False}
    reply = puppet.server.chat("x", response_format={"type": "json_schema", "json_schema": named})
    assert reply.choices[0].message.content == "[]"


def test_models_and_the_description_of_the_api(puppet):
    server = puppet.server
    assert (
        server.client.models.retrieve("org/tiny").id
        == server.anthropic.models.retrieve("org/tiny").display_name
    )
    assert [model.id for model in server.anthropic.models.list()] == ["tiny", "org/tiny"]
    with pytest.raises(anthropic.NotFoundError) as missing:
        server.anthropic.models.retrieve("other")
    assert missing.value.body["error"]["type"] == "not_found_error"
    document = server.ask("/openapi.json")[1]
    assert {*BODIES, "/v1/models/{name}", "/health"} <= document["paths"].keys() and "/sleep" not in document[
        "paths"
    ]
    assert "previous_response_id" in document["components"]["schemas"]["ResponsesBody"]["properties"]
    assert server.ask("/sleep", {})[0] == 404


@pytest.mark.slow
def test_the_agents_sdk_and_litellm(puppet):
    python = ROOT / ".venv-clients/bin/python"
    if not python.exists():
        pytest.skip("`make .venv-clients/installed` installs these clients")
    weather = "<think>hm</think>" + KINDS["hermes"].calls.partition("\n<tool_call>")[0].replace(
        ', "days": 2, "unit": "C", "zone": [1]', ""
    )
    puppet.says(*[weather, "Fine."] * 10)
    script = Path(__file__).parents[2] / "support/agent_clients.py"
    # None of this machine's proxies or keys reach them.
    done = subprocess.run(
        [python, "-I", script, puppet.server.url, KEY, str(CONTEXT)],
        env={"PATH": os.environ["PATH"]},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == ["Fine."] * 10
    assert len(puppet.prompts) == 20 and all("Sunny in  12" in prompt for prompt in puppet.prompts[1::2])
