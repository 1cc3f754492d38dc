"""For each format, a small template with the demands of its kind, and a reply as such a model writes it."""

from typing import NamedTuple

WEATHER = {
    "name": "weather",
    "description": "The forecast.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "days": {"type": "integer"},
            "unit": {"$ref": "#/$defs/unit"},
            "zone": {"anyOf": [{"type": "array", "items": {"type": "integer"}}, {"type": "null"}]},
        },
        "required": ["city"],
        "additionalProperties": False,
        "$defs": {"unit": {"enum": ["C", "F"]}},
    },
}
NOW = {"name": "now"}
# The city reads as a number, and keeps its space.
ARGUMENTS = {"city": " 12", "days": 2, "unit": "C", "zone": [1]}
JSON = '{"city": " 12", "days": 2, "unit": "C", "zone": [1]}'
BOTH = [("weather", ARGUMENTS), ("now", {})]

ALL, ONE, SEP, END_ONE, END_ALL = (
    "<\uff5ctool\u2581{}\uff5c>".format(name.replace(" ", "\u2581"))
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)
SPECIAL_TOKENS = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>", "<|eom_id|>", "<|junk|>"),
    *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", ALL, ONE, SEP, END_ONE, END_ALL),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    *("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|call|>"),
]


class Kind(NamedTuple):
    parser: str
    template: str
    # The parts of a reply, as the model writes them.
    thoughts: str
    text: str
    calls: str
    expected_calls: list = BOTH
    # What the model writes before an answer that calls nothing.
    answer_head: str = ""


def template(
    calls, thoughts="", head="{{ tools | tojson if tools else '' }}", guard="", opening="<s>assistant\n"
):
    """`calls`, `thoughts` and `guard` see a message as m."""
    return (
        head + "{% for m in messages %}" + guard + "<s>{{ m.role }}\n"
        "{% if m.reasoning_content %}" + thoughts + "{% endif %}{{ m.content }}"
        "{% if 'tool_calls' in m %}" + calls + "{% endif %}</s>{% endfor %}"
        "{% if add_generation_prompt %}" + opening + "{% endif %}"
    )


def each_call(body, joint=""):
    return (
        "{% for c in m.tool_calls %}{% set name, arguments = c.function.name, c.function.arguments %}"
        + body
        + "{% if not loop.last %}{{ "
        + repr(joint)
        + " }}{% endif %}{% endfor %}"
    )


def refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('refused') }}{% endif %}"


THINK = "<think>{{ m.reasoning_content }}</think>"
BARE = "{{ v if v is string else v | tojson }}"
AS_OBJECT = '{"name": "{{ name }}", "arguments": {{ arguments | tojson }}}'
NINE = refuse("m.role == 'tool' and m.tool_call_id | length != 9") + refuse(
    "m.role == 'user' and not loop.first and loop.previtem.role in ('user', 'tool')"
)
HERMES = template(each_call("<tool_call>\n" + AS_OBJECT + "\n</tool_call>", "\n"), THINK)

KINDS = {
    "hermes": Kind(
        "hermes",
        HERMES,
        "<think>\nhm\n</think>\n\n",
        "Sure.\n",
        f'<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    ),
    "llama": Kind(
        "llama3_json",
        template(
            refuse("m.tool_calls | length != 1")
            + each_call(AS_OBJECT.replace('"arguments"', '"parameters"')),
            head='{% if tools %}{{ tools | tojson }} Write {"name": N, "parameters": P}.{% endif %}',
        ).replace('"{{ name }}"', "{{ name | tojson }}"),
        "",
        "",
        f'{{"name": "weather", "parameters": {JSON}}}',
        BOTH[:1],
    ),
    "mistral_list": Kind(
        "mistral",
        template("[TOOL_CALLS][" + each_call(AS_OBJECT, ", ") + "]", guard=NINE),
        "",
        "Sure.",
        f'[TOOL_CALLS][{{"name": "weather", "arguments": {JSON}}}, {{"name": "now", "arguments": {{}}}}]',
    ),
    "mistral": Kind(
        "mistral",
        template(
            each_call("[TOOL_CALLS]{{ name }}[ARGS]{{ arguments | tojson }}"),
            "[THINK]{{ m.reasoning_content }}[/THINK]",
            guard=NINE,
        ),
        "[THINK]hm[/THINK]",
        "Sure.",
        f"[TOOL_CALLS]weather[ARGS]{JSON}[TOOL_CALLS]now[ARGS]{{}}",
    ),
    "qwen_xml": Kind(
        "qwen3_coder",
        template(
            each_call(
                "<tool_call>\n<function={{ name }}>\n{% for k, v in arguments | items %}<parameter={{ k }}>\n"
                + BARE
                + "\n</parameter>\n{% endfor %}</function>\n</tool_call>",
                "\n",
            ),
            THINK,
            guard=refuse("m.role == 'system' and not loop.first"),
            opening="<s>assistant\n<think>\n",
        ),
        "hm\n</think>\n\n",
        "Sure.\n\n",
        "<tool_call>\n<function=weather>\n<parameter=city>\n 12\n</parameter>\n<parameter=days>\n2\n"
        "</parameter>\n<parameter=unit>\nC\n</parameter>\n<parameter=zone>\n[1]\n</parameter>\n"
        "</function>\n</tool_call>\n"
        "<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    # These two show no tools, and take arguments only as text.
    "deepseek_v3": Kind(
        "deepseek_v3",
        template(
            ALL
            + each_call(
                ONE + "function" + SEP + "{{ name + '\n```json\n' + arguments }}\n```" + END_ONE, "\n"
            )
            + END_ALL,
            head="",
            opening="<s>assistant\n<think>\n",
        ),
        "hm</think>",
        "Sure.",
        f"{ALL}{ONE}function{SEP}weather\n```json\n{JSON}\n```{END_ONE}\n"
        f"{ONE}function{SEP}now\n```json\n{{}}\n```{END_ONE}{END_ALL}",
    ),
    "deepseek_v31": Kind(
        "deepseek_v31",
        template(
            ALL + each_call(ONE + "{{ name }}" + SEP + "{{ '' + arguments }}" + END_ONE) + END_ALL,
            head="",
            opening="<s>assistant\n</think>",
        ),
        "",
        "Sure.",
        f"{ALL}{ONE}weather{SEP}{JSON}{END_ONE}{ONE}now{SEP}{{}}{END_ONE}{END_ALL}",
    ),
    "glm": Kind(
        "glm45",
        template(
            each_call(
                "<tool_call>{{ name }}{% for k, v in arguments.items() %}<arg_key>{{ k }}</arg_key>"
                "<arg_value>" + BARE + "</arg_value>{% endfor %}</tool_call>"
            ),
            THINK,
        ),
        "<think>hm</think>\n",
        "Sure.\n",
        "<tool_call>weather<arg_key>city</arg_key><arg_value> 12</arg_value><arg_key>days</arg_key>"
        "<arg_value>2</arg_value><arg_key>unit</arg_key><arg_value>C</arg_value><arg_key>zone</arg_key>"
        "<arg_value>[1]</arg_value></tool_call><tool_call>now</tool_call>",
    ),
    "gemma": Kind(
        "gemma4",
        template(
            each_call(
                "<|tool_call>call:{{ name }}{{ '{' }}{% for k, v in arguments | dictsort %}{{ k }}:"
                """{{ '<|"|>' + v + '<|"|>' if v is string else v }}"""
                "{{ '' if loop.last else ',' }}{% endfor %}}<tool_call|>"
            ),
            "<|channel>thought\n{{ m.reasoning }}<channel|>",
            guard=refuse("m.role == 'tool' and not m.name"),
        ),
        "<|channel>thought\nhm<channel|>",
        "Sure.",
        '<|tool_call>call:weather{city:<|"|> 12<|"|>,days:2,unit:<|"|>C<|"|>,zone:[1]}<tool_call|>'
        "<|tool_call>call:now{}<tool_call|>",
    ),
    "gpt_oss": Kind(
        "openai",
        template(
            "{% set f = m.tool_calls[0].function %}<|channel|>commentary to=functions.{{ f.name }} "
            "<|constrain|>json<|message|>{{ f.arguments | tojson }}<|call|>",
            "<|channel|>analysis<|message|>{{ m.thinking + '' }}<|end|>",
            head="{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}",
            guard=refuse("m.thinking and m.content and m.tool_calls"),
            opening="<|start|>assistant",
        ),
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant",
        "<|channel|>commentary<|message|>Sure.<|end|><|start|>assistant",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}<|call|>",
        BOTH[:1],
        "<|channel|>final<|message|>",
    ),
}
