"""Llama 3: a reply that is {"name": "f", "parameters": {}}, perhaps after <|python_tag|>"""

from typing import TYPE_CHECKING

from compiled_llm.chat.conversation import Json
from compiled_llm.chat.formats.base import Call, Format, Tools, as_json, read_json_call
from compiled_llm.chat.scanner import Reader, Scanner

if TYPE_CHECKING:
    from compiled_llm.chat.rules import Rules

_TAG = "<|python_tag|>"


class Llama(Format):
    names = ("llama3_json", "llama4_json")
    # Other templates have "parameters" too, where they list the tools, but ask for "arguments".
    sign = r'(?s)\A(?!.*"arguments\\?").*\{\\?"name\\?":[^{}]{0,60}"parameters\\?"'
    openers, stop_tags = (_TAG,), ("<|eom_id|>",)

    def read_untagged(self, scanner: Scanner, tools: Tools, is_held: bool) -> Reader[None]:
        yield from self.read_calls(scanner, "", tools)

    def read_calls(self, scanner: Scanner, opener: str, tools: Tools) -> Reader[None]:
        # With no tag to go by, only a tool's name tells a call from an answer in JSON.
        end = scanner.at
        while (yield from read_json_call(scanner, only=tools)):
            yield from scanner.take(";", ",")
            end = scanner.at
        scanner.at = end

    def write(self, calls: list[Call]) -> str:
        return "; ".join(as_json({"name": name, "parameters": arguments}) for name, arguments in calls)

    def call_rule(self, rules: "Rules", name: str, schema: Json | None) -> str:
        # Cut where JSON's own terminals end, so that an answer in JSON can begin alike.
        head = " ".join(map(rules.literal, ("{", '"name"', ": ", f'"{name}"', ", ", '"parameters"', ": ")))
        return f'{head} {rules.arguments(schema)} "}}"'

    def forced_rule(self, rules: "Rules", call: str, several: bool) -> str:
        """These models are trained to make one call at a time."""
        return f"({rules.literal(_TAG)})? {call}"

    def auto_rule(self, rules: "Rules", call: str, several: bool) -> str:
        return rf"{self.forced_rule(rules, call, several)} | /\s*[^\s{{](?s:.*)/"
