"""Each format through the engine: its special tokens, its grammar, and its template."""

import json

import jsonschema
import pytest

from tests.support.chat_formats import HERMES, KINDS, NOW, WEATHER, refuse, template
from tests.support.checkpoints import CHAT_TEMPLATE
from tests.support.servers import user

ASK = user("Well?")
BOUNDED = {
    "type": "object",
    "properties": {
        "word": {"type": "string", "pattern": "^[a-c]{2}$"},
        "unit": {"$ref": "#/$defs/unit"},
        "count": {"type": ["integer", "null"], "minimum": 1, "maximum": 9},
        "inner": {
            "type": "object",
            "properties": {"u": {"$ref": "#/$defs/unit"}},
            "additionalProperties": False,
        },
    },
    "required": ["unit"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["C", "7"]}},
}


def tools(*functions, **fields):
    return [{"type": "function", "function": each | fields} for each in functions]


def chat(puppet, messages=ASK, **body):
    status, reply = puppet.server.ask(
        "/v1/chat/completions", {"messages": messages, "max_tokens": 400} | body
    )
    assert status == 200, reply
    return reply["choices"][0]["message"]


def parts(message):
    calls = [each["function"] for each in message.get("tool_calls", ())]
    return (
        message.get("reasoning", ""),
        message["content"] or "",
        [(c["name"], json.loads(c["arguments"])) for c in calls],
    )


def with_results(message):
    return [
        message,
        *({"role": "tool", "tool_call_id": c["id"], "content": "Sunny"} for c in message["tool_calls"]),
    ]


@pytest.fixture(params=KINDS)
def kind(request, puppet):
    puppet.use(KINDS[request.param].template)
    return KINDS[request.param]


def test_a_reply_is_read_and_goes_back_through_its_template(puppet, kind):
    puppet.says(
        "<|junk|>" + kind.thoughts + kind.text + kind.calls,
        kind.thoughts + kind.answer_head + "Fine<|junk|>.",
    )
    message = chat(puppet, tools=tools(WEATHER, NOW))
    thoughts = "hm" if kind.thoughts else ""
    assert parts(message) == (thoughts, "Sure." if kind.text else "", kind.expected_calls)
    assert "weather" in puppet.prompts[0]

    # As an agent sends it: with instructions in the middle, and a remark after the results.
    history = [*ASK, {"role": "developer", "content": "Be brief."}, *with_results(message), *user("And?")]
    assert parts(chat(puppet, history, tools=tools(WEATHER, NOW))) == (thoughts, "Fine.", [])
    assert all(text in puppet.prompts[1] for text in (kind.calls, "Be brief.", "Sunny", "And?"))


def test_the_grammar_admits_what_the_model_writes(puppet, kind):
    thoughts, text = "hm" if kind.thoughts else "", "Sure." if kind.text else ""
    strict, mixed = tools(WEATHER, NOW, strict=True), tools(WEATHER) + tools(NOW, strict=True)
    for offered in (strict, mixed):
        puppet.says(kind.thoughts + kind.text + kind.calls)
        assert parts(chat(puppet, tools=offered)) == (thoughts, text, kind.expected_calls)
    json_or_call = {"tools": strict, "response_format": {"type": "json_object"}}
    for options in ({"tools": strict, "tool_choice": "required"}, json_or_call):
        puppet.says(kind.thoughts + kind.calls)
        assert parts(chat(puppet, **options)) == (thoughts, "", kind.expected_calls)
    for options, answer in (
        ({"tools": strict}, "No."),
        (json_or_call, '{"no": 1}'),
        ({"structured_outputs": {"regex": "a+"}}, "aa"),
    ):
        puppet.says(kind.thoughts + kind.answer_head + answer)
        assert parts(chat(puppet, **options)) == (thoughts, answer, [])


def test_a_forced_call_of_a_random_model_fits_its_schema(puppet, kind):
    puppet.says(*[kind.thoughts] * 6)
    body = {"tools": tools({"name": "f", "parameters": BOUNDED}, NOW), "n": 6, "seed": 0, "max_tokens": 400}
    body["tool_choice"] = {"type": "function", "function": {"name": "f"}}
    for choice in puppet.server.ask("/v1/chat/completions", {"messages": ASK} | body)[1]["choices"]:
        _, text, [(name, arguments)] = parts(choice["message"])
        assert (text, name, choice["finish_reason"]) == ("", "f", "tool_calls")
        jsonschema.validate(arguments, BOUNDED)


def test_a_call_that_was_cut_off_goes_back(puppet, kind):
    start = kind.thoughts + kind.calls.partition("12")[0]
    puppet.says(kind.thoughts + kind.calls)
    cut = chat(puppet, tools=tools(WEATHER), max_tokens=len(puppet.tokenizer.encode(start)) + 1)
    chat(puppet, [*ASK, *with_results(cut)], tools=tools(WEATHER), max_tokens=1)
    assert " 1" in puppet.prompts[-1].rpartition("city")[2]


def test_a_stop_string_applies_only_to_the_answer(puppet, kind):
    puppet.says(kind.thoughts + kind.answer_head + "Oh, hm.")
    assert parts(chat(puppet, stop=["hm", "\n", "final"])) == ("hm" if kind.thoughts else "", "Oh, ", [])


def test_a_template_for_one_call_is_given_several_in_turn(puppet):
    puppet.says(KINDS["hermes"].calls)
    history = [*ASK, *with_results(chat(puppet, tools=tools(WEATHER, NOW)))]
    for name in ("llama", "gpt_oss"):
        puppet.use(KINDS[name].template)
        chat(puppet, history, max_tokens=1)
        first, second, _ = puppet.prompts[0].split("Sunny")
        assert "weather" in first and "now" in second


def test_a_template_that_knows_nothing_of_tools(puppet):
    refuses_roles = "{% for m in messages if m.role in ('system', 'tool') %}{{ refuse() }}{% endfor %}"
    for source in (CHAT_TEMPLATE, refuses_roles + CHAT_TEMPLATE):
        puppet.use(source)
        puppet.says(KINDS["hermes"].calls)
        chat(
            puppet,
            [*ASK, *with_results(chat(puppet, tools=tools(WEATHER, NOW)))],
            tools=tools(WEATHER),
            max_tokens=1,
        )
        assert json.dumps(WEATHER) in puppet.prompts[0] and "<tool_call>" in puppet.prompts[0]
        example = puppet.prompts[0].partition("how you call a function.")[2].partition("Well?")[0]
        assert "assistant" in example and '{"name": "weather", "arguments": {"city": "..."}}' in example
        assert KINDS["hermes"].calls in puppet.prompts[1] and "Sunny" in puppet.prompts[1]
        chat(puppet, tools=tools(WEATHER), tool_choice="none", max_tokens=1)
        assert "weather" not in puppet.prompts[2]


def test_no_calls_and_no_content_change_no_prompt(puppet):
    puppet.use(template("CALLS"))
    for turn in ({"content": ""}, {"content": None, "tool_calls": []}):
        chat(puppet, [*ASK, {"role": "assistant"} | turn, *ASK], max_tokens=1)
    assert puppet.prompts[0] == puppet.prompts[1]


def test_the_parser_starts_where_the_prompt_leaves_it(puppet):
    puppet.says("a</think>b", " c</think>d", "e")
    assert parts(chat(puppet, user("What is <think>"))) == ("", "a</think>b", [])
    continuing = {"add_generation_prompt": False, "continue_final_message": True}
    assert parts(chat(puppet, [*ASK, {"role": "assistant", "content": "<think>So"}], **continuing)) == (
        " c",
        "d",
        [],
    )
    puppet.use(HERMES, reasoning_parser="none")
    puppet.says("<think>a</think>b")
    assert parts(chat(puppet)) == ("", "ab", [])


def test_allowed_tools_are_the_only_ones_called(puppet):
    puppet.says(KINDS["hermes"].calls)
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools(NOW)}}
    message = chat(puppet, tools=tools(WEATHER, NOW), tool_choice=choice, max_tokens=40)
    assert message["tool_calls"][0]["function"]["name"] == "now" and "weather" in puppet.prompts[0]


def test_a_checkpoints_response_template_reads_its_replies(puppet, monkeypatch):
    calls = {"open": "[ARGS]", "close": "[CALL_ID]", "content": "json", "repeats": True}
    own = {"start_anchor": "assistant\n", "fields": {"content": {}, "tool_calls": calls}}
    renderer = puppet.tokenizer.transformers_tokenizer
    monkeypatch.setattr(renderer, "response_template", own)
    monkeypatch.setattr(renderer, "chat_template", template(""))
    puppet.use(None)
    puppet.says('So<|junk|>[ARGS]{"name": "now", "arguments": {}}[CALL_ID]')
    assert parts(chat(puppet, tools=tools(NOW, strict=True))) == ("", "So", [("now", {})])
    assert parts(chat(puppet, tools=tools(NOW), tool_choice="required", parallel_tool_calls=False))[2] == [
        ("now", {})
    ]


def test_a_template_that_keeps_one_system_message_and_knows_few_efforts(puppet):
    only_last = "{{ (messages | selectattr('role', 'eq', 'system') | list | last or {}).content }}"
    others = CHAT_TEMPLATE.replace("in messages", "in messages if message.role != 'system'")
    guard = refuse("reasoning_effort | default('low') not in ('none', 'low', 'xhigh')")
    puppet.use(guard + "{{ reasoning_effort }}:" + only_last + others)
    history = [{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}, *ASK]
    for effort in ("high", "minimal"):
        chat(puppet, history, reasoning_effort=effort, max_tokens=1)
    assert [prompt.partition("<s>")[0] for prompt in puppet.prompts] == ["xhigh:A\n\nB", "low:A\n\nB"]
