"""Collects the Lark rules that hold a model to its format of calls."""

import itertools

from compiled_llm.chat.conversation import Json
from compiled_llm.engine.grammar import GrammarCompiler
from compiled_llm.engine.grammar_lark import ANY_TEXT, MAX_LENGTH, json_rule
from compiled_llm.requests.inputs import RequestError


class Rules:
    """Methods return a term, which stands for their text inside another rule."""

    any_text = ANY_TEXT

    def __init__(self, grammars: GrammarCompiler) -> None:
        self.literal = grammars.literal
        self._grammars = grammars
        self._lines: list[str] = []
        self._numbers = itertools.count()
        self._length = 0
        self._up_to: dict[str, str] = {}

    def new_name(self) -> str:
        return f"rule_{next(self._numbers)}"

    def add(self, body: str) -> str:
        name = self.new_name()
        self.define(f"{name}: {body}")
        return name

    def define(self, line: str) -> None:
        self._lines.append(line)
        self._length += len(line)
        if self._length > MAX_LENGTH:
            raise RequestError(f"the grammar of these tools is longer than {MAX_LENGTH} characters", "tools")

    def json(self, schema: Json) -> str:
        return self.add(json_rule(schema))

    def arguments(self, schema: Json | None) -> str:
        """A JSON object, which None leaves free."""
        return self.json({"type": "object"} | (schema or {}))

    def up_to(self, tag: str) -> str:
        """Any text, through the first occurrence of a tag."""
        if tag not in self._up_to:
            self._up_to[tag] = self.new_name()
            self.define(self._grammars.text_up_to(self._up_to[tag], tag))
        return self._up_to[tag]

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])
