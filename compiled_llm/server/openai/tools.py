"""Turns `tools` and `tool_choice` into a grammar. It spells calls as the parser reads them."""

import json

from compiled_llm.engine.grammar import GrammarCompiler
from compiled_llm.engine.grammar_lark import ANY_TEXT, json_rule
from compiled_llm.requests.inputs import RequestError
from compiled_llm.requests.structured_outputs import StructuredOutputsParams
from compiled_llm.server.openai.parsers import CALL_CLOSE, CALL_OPEN
from compiled_llm.server.openai.protocol import ChatBody, Function

_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


def callable_functions(body: ChatBody) -> list[Function]:
    functions = {tool.function.name: tool.function for tool in body.tools}
    if len(functions) < len(body.tools):
        raise RequestError("tools has two functions of the same name")
    match body.tool_choice:
        case "none":
            return []
        case "required" if not functions:
            raise RequestError("tool_choice is 'required', but there are no tools")
        case "auto" | "required":
            return list(functions.values())
        case {"type": "function", "function": {"name": str(name)}}:
            if name not in functions:
                raise RequestError(f"tool_choice names {name!r:.80}, which is not among the tools")
            return [functions[name]]
    raise RequestError(
        "tool_choice must be 'none', 'auto', 'required' or {'type': 'function', 'function': {'name': ...}}"
    )


def call_structure(
    body: ChatBody,
    functions: list[Function],
    answer: StructuredOutputsParams | None,
    grammars: GrammarCompiler,
) -> StructuredOutputsParams:
    """The form of a reply that calls the functions or, under "auto", gives an answer instead."""
    is_auto = body.tool_choice == "auto"
    several = body.parallel_tool_calls and not isinstance(body.tool_choice, dict)
    opening = grammars.literal(CALL_OPEN)
    calls = f"{opening} call" + (rf' ("\n" {opening} call)*' if several else "")
    if not is_auto:
        start = calls
    elif answer is None:
        start = f"(lead call){'*' if several else '?'} {ANY_TEXT}\n{grammars.text_up_to('lead', CALL_OPEN)}"
    elif (schema := answer.json_schema()) is not None:
        start = f"{calls} | answer\nanswer: {json_rule(schema)}"
    else:
        raise RequestError("structured_outputs can go with tools only if its form is JSON")

    choices, rules = [], []
    for index, function in enumerate(functions):
        head = json.dumps(f'{function.name}", "arguments": ', ensure_ascii=False)
        choices.append(f"{head} arguments_{index}")
        parameters = (function.parameters or _NO_PARAMETERS) if function.strict or not is_auto else {}
        rules.append(f"arguments_{index}: {json_rule({'type': 'object'} | parameters)}")
    call = rf'call: "\n{{\"name\": \"" ({" | ".join(choices)}) "}}\n" {grammars.literal(CALL_CLOSE)}'
    return StructuredOutputsParams(grammar="\n".join([f"start: {start}", call, *rules]))
