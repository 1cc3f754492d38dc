"""Replies as text, with no engine."""

import json
import random
from functools import partial
from typing import get_args

import pytest

from compiled_llm.chat.conversation import Event, Tool, read_arguments
from compiled_llm.chat.formats import FORMATS, choose_format
from compiled_llm.chat.parser import ReplyParser, Scanning
from compiled_llm.chat.response_template import ResponseTemplate, TemplateReading
from compiled_llm.config.server import ToolParser
from tests.support.chat_formats import ARGUMENTS, BOTH, KINDS, NOW, SPECIAL_TOKENS, WEATHER

TOOLS = {each["name"]: Tool(each) for each in (WEATHER, NOW)}


def source_of(kind, primer="", tools=TOOLS):
    read = partial(choose_format(KINDS[kind].template).read, tools=tools, is_held=False)
    return lambda: Scanning(read, primer)


def events_of(new_source, pieces, several=True):
    parser, events = ReplyParser(new_source(), several), []
    for index, piece in enumerate(pieces):
        for event in parser.feed(piece, index == len(pieces) - 1):
            if events and events[-1].kind == event.kind:
                event = Event(event.kind, events.pop().text + event.text)
            events.append(event)
    return events


def parse(new_source, text, several=True):
    """The thoughts, the text and the calls, which must be the same wherever the text is cut."""
    events = events_of(new_source, [text], several)
    for pieces in [[*text, ""], *([text[:cut], text[cut:]] for cut in range(len(text) + 1))]:
        assert events_of(new_source, pieces, several) == events, pieces
    calls = []
    for kind, piece in events:
        if kind == "call":
            calls.append((piece, ""))
        elif kind != "text" and kind != "thought":
            name, arguments = calls[-1]
            calls[-1] = name, json.loads(arguments) if kind == "call_end" else arguments + piece
    return *(
        "".join(each.text for each in events if each.kind == kind) for kind in ("thought", "text")
    ), calls


@pytest.mark.parametrize("name", KINDS)
def test_each_format_is_recognised_and_read(name):
    kind = KINDS[name]
    chosen = choose_format(kind.template)
    assert kind.parser in chosen.names and type(choose_format("", kind.parser)) is type(chosen)
    source = source_of(name, "<think>\n" if kind.thoughts.startswith("hm") else "")
    expected = ("hm" if kind.thoughts else "", "Sure." if kind.text else "", kind.expected_calls)
    assert parse(source, kind.thoughts + kind.text + kind.calls) == expected
    assert parse(source_of(name), chosen.write(BOTH)) == ("", "", BOTH)
    assert parse(source_of(name), chosen.write(BOTH), several=False) == ("", "", BOTH[:1])
    assert parse(source_of(name), kind.answer_head + "a <b [c {d ") == ("", "a <b [c {d ", [])


def test_the_flag_names_every_format():
    assert set(get_args(ToolParser)) == {name for kind in FORMATS for name in kind.names}


@pytest.mark.parametrize("name", KINDS)
def test_a_damaged_reply_is_read_alike_wherever_it_is_cut(name):
    kind, rng = KINDS[name], random.Random(0)
    reply, source = kind.thoughts + kind.text + kind.calls, source_of(name)
    for _ in range(150):
        start = rng.randrange(len(reply))
        damage = rng.choice(["", "", *'"\\{}[]\n<', *SPECIAL_TOKENS, kind.calls])
        text = reply[:start] + damage + reply[rng.choice([start, start + 3, len(reply)]) :]
        events = events_of(source, [text])
        assert events_of(source, [*text, ""]) == events, text
        kinds = [event.kind for event in events]
        assert kinds.count("call") == kinds.count("call_end") + kinds.count("call_cut")


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize(
    ("kind", "primer", "text", "expected"),
    [
        ("hermes", "", "<think>\nhm <\n</think>\n\nyes", ("hm <", "yes", [])),
        ("hermes", "", "<think>cut </th", ("cut </th", "", [])),
        ("hermes", "", "no <think>tag</think>", ("", "no <think>tag</think>", [])),
        ("hermes", "", f"<think>{call('f', '{}')}</think>", (call("f", "{}"), "", [])),
        ("hermes", "", call("f", r'{"a": "}\"</tool_call>"}'), ("", "", [("f", {"a": '}"</tool_call>'})])),
        (
            "hermes",
            "",
            '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>',
            ("", "", [("f", {"a": 1})]),
        ),
        ("hermes", "", '<tool_call>{"name": "f", "arguments": {}\n</tool_call>x', ("", "x", [("f", {})])),
        ("hermes", "", '<tool_call>{"name": "f", "arguments": {"a": "b', ("", "", [("f", '{"a": "b')])),
        ("hermes", "", "a <tool_call>oops</tool_call> x", ("", "a <tool_call>oops</tool_call> x", [])),
        ("hermes", "", '{"name": "now", "arguments": {}}', ("", "", BOTH[1:])),
        ("hermes", "", '{"name": "Ann", "arguments": {}}', ("", '{"name": "Ann", "arguments": {}}', [])),
        ("hermes", "", '<tool_call>[{"name": "now"}, {"name": "now"}]</tool_call>', ("", "", BOTH[1:] * 2)),
        ("hermes", "<think>so ", "far</think>x", ("far", "x", [])),
        ("hermes", "<think></think>", "<think>x", ("", "<think>x", [])),
        ("hermes", "It is", " <think>", ("", " <think>", [])),
        (
            "hermes",
            call("f", "{}") + '<tool_call>{"name": "g", "arguments": {"a',
            '": 1}}',
            ("", "", [("g", {"a": 1})]),
        ),
        ("llama", "", '{"name": "Ann", "parameters": {}}', ("", '{"name": "Ann", "parameters": {}}', [])),
        ("llama", "", ' {"name": "now"}', ("", ' {"name": "now"}', [])),
        (
            "llama",
            "",
            'So<|python_tag|>{"type": "function", "name": "now", "parameters": {}}',
            ("", "So", BOTH[1:]),
        ),
        ("mistral", "", "[TOOL_CALLS]now[CALL_ID]abcdefghi[ARGS]{}", ("", "", BOTH[1:])),
        ("mistral", "", '[TOOL_CALLS] [{"name": "now", "arguments": {}, "id": "a"}]', ("", "", BOTH[1:])),
        (
            "qwen_xml",
            "",
            "<function=weather><parameter=city>\n\n  a\n\n</parameter>"
            "<parameter=zone>None</parameter></function>",
            ("", "", [("weather", {"city": "\n  a\n", "zone": None})]),
        ),
        (
            "glm",
            "",
            "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>NaN</arg_value>\n</tool_call>",
            ("", "", [("f", {"a": "NaN"})]),
        ),
        (
            "gemma",
            "",
            '<|tool_call>call:f{a:{b c:[<|"|>",x:<tool_call|><|"|>,true]}}<tool_call|>',
            ("", "", [("f", {"a": {"b c": ['",x:<tool_call|>', True]}})]),
        ),
        ("gpt_oss", "", " to=functions.now<|channel|>commentary json<|message|>{}", ("", "", BOTH[1:])),
        ("gpt_oss", "<|channel|>final<|message|>It", " is", ("", " is", [])),
    ],
)
def test_what_models_really_write(kind, primer, text, expected):
    assert parse(source_of(kind, primer), text) == expected


@pytest.mark.parametrize(
    ("kind", "false_start"),
    [
        ("hermes", r"<tool_call>{\""),
        ("llama", r"<|python_tag|>{\""),
        ("mistral", "[TOOL_CALLS][{"),
        ("glm", "<tool_call>"),
        ("qwen_xml", "<function="),
    ],
)
def test_false_starts_stay_text_and_are_not_read_over_and_over(kind, false_start):
    text, source = false_start * 400, source_of(kind)()
    assert "".join(each.text for each in source.feed(text, True)) == text
    assert events_of(source_of(kind), [*text, ""]) == [Event("text", text)]
    assert source._scanner._num_read < 20 * len(text)


def test_without_tools_a_call_is_text():
    assert parse(source_of("hermes", tools={}), call("f", "{}")) == ("", call("f", "{}"), [])


def test_arguments_stream():
    for name in ("hermes", "llama", "mistral", "qwen_xml", "deepseek_v3", "glm", "gpt_oss"):
        events = source_of(name)().feed(KINDS[name].calls.partition("12")[0] + "1", False)
        assert "".join(each.text for each in events) == 'weather{"city": " 1'


OWN = {
    "start_anchor": "<s>assistant\n",
    "fields": {
        "thinking": {"open": "<mind>", "close": "</mind>"},
        "tool_calls": {
            "open_pattern": r"<use (?P<name>\w+)>",
            "close": "</use>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {},
    },
}


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        (
            "",
            f"<mind> a b </mind> So <use weather>{json.dumps(ARGUMENTS)}</use><use now>{{}}</use>",
            ("a b", "So", BOTH),
        ),
        ("<mind><s>assistant\n<mind>\n", "a</mind>b", ("a", "b", [])),
        ("<mind> and no anchor", "a", ("", "a", [])),
        ("", "<use now>{}</use><use f>oops</use> x", ("", "<use f>oops</use> x", BOTH[1:])),
        ("", 'a<use f>{"cut', ("", 'a<use f>{"cut', [])),
    ],
)
def test_a_checkpoints_own_template(prompt, text, expected):
    template = ResponseTemplate(OWN)
    assert (
        parse(lambda: TemplateReading(template, template.primer(prompt), list(TOOLS.values())), text)
        == expected
    )


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("", {}),
        ('{"a": "b\n\tc\\"",\n"d": 1}', {"a": 'b\n\tc"', "d": 1}),
        ('{"run": "rm -r /tmp/', {"arguments": '{"run": "rm -r /tmp/'}),
        ('{"run": "rm -r /tmp/"x""}', {"arguments": '{"run": "rm -r /tmp/"x""}'}),
        ("[1]", {"arguments": "[1]"}),
        ("{a", {"arguments": "{a"}),
        ("\ud800", {"arguments": "\ud800"}),
    ],
)
def test_any_arguments_become_an_object(text, value):
    assert read_arguments(text) == value
