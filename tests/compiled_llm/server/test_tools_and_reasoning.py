import json

PARAMETERS = {
    "type": "object",
    "properties": {"unit": {"$ref": "#/$defs/unit"}},
    "required": ["unit"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["C", "F"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now"}},
]


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def both_ways(server, text, **options):
    """The reply's reasoning, content, calls and finish reason, which must be the same when streamed."""
    (whole,) = server.chat(text, **options).choices
    parts = [chunk.choices[0] for chunk in server.chat(text, stream=True, **options)]
    calls = {}
    for each in (each for part in parts for each in part.delta.tool_calls or ()):
        calls.setdefault(each.index, [each.function.name, ""])[1] += each.function.arguments
    streamed = (
        "".join(getattr(part.delta, "reasoning", "") for part in parts),
        "".join(part.delta.content or "" for part in parts),
        list(calls.values()),
        parts[-1].finish_reason,
    )
    message = whole.message
    whole_calls = [[each.function.name, each.function.arguments] for each in message.tool_calls or ()]
    assert streamed == (
        getattr(message, "reasoning", ""),
        message.content or "",
        whole_calls,
        whole.finish_reason,
    )
    return streamed


def test_auto_reads_what_the_model_writes(scripted):
    prompt = f"SAY<think>hm</think>Sure.{call('now', '{}')}|"
    assert both_ways(scripted, prompt, tools=TOOLS) == ("hm", "Sure.", [["now", "{}"]], "tool_calls")
    assert both_ways(scripted, prompt, tools=TOOLS, tool_choice="none")[2:] == ([], "stop")


def test_a_strict_tool_has_valid_arguments_under_auto(scripted):
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    prompt = "SAYOk" + call("weather", '{"unit": "K"}') + "|"
    _, content, [(_, arguments)], _ = both_ways(scripted, prompt, tools=tools)
    assert content == "Ok" and json.loads(arguments)["unit"] in ("C", "F")
    assert both_ways(scripted, "SAYNo call.|", tools=tools) == ("", "No call.", [], "stop")


def test_a_named_or_required_tool_is_forced_on_a_random_model(server, scripted):
    named = {"type": "function", "function": {"name": "weather"}}
    _, content, [(name, arguments)], reason = both_ways(scripted, "Hi", tools=TOOLS, tool_choice=named)
    assert (content, name, reason) == ("", "weather", "tool_calls")
    assert json.loads(arguments)["unit"] in ("C", "F")
    required = both_ways(server, "Hi", tools=TOOLS[1:], tool_choice="required", parallel_tool_calls=False)
    assert required == ("", "", [["now", "{}"]], "tool_calls")


def test_a_structure_applies_after_the_reasoning(scripted):
    options = {"extra_body": {"structured_outputs": {"choice": ["yes"]}}}
    assert both_ways(scripted, "SAY<think>free text</think>no|", **options) == (
        "free text",
        "yes",
        [],
        "stop",
    )
    assert both_ways(scripted, "SAYno|", **options) == ("", "yes", [], "stop")


def test_tools_with_a_response_format_allow_either(scripted):
    options = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    assert both_ways(scripted, "SAY{}|", **options) == ("", "{}", [], "stop")
    assert both_ways(scripted, f"SAY{call('now', '{}')}|", **options)[2] == [["now", "{}"]]


def test_a_call_and_its_result_can_be_sent_back(scripted):
    message = scripted.chat(f"SAY{call('now', '{}')}|", tools=TOOLS).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "SAYNoon.|"}
    reply = scripted.client.chat.completions.create(model="tiny", messages=[message, result], tools=TOOLS)
    assert reply.choices[0].message.content == "Noon."
