"""What a format of tool calls provides. Most need only their tags, one reader and one rule."""

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from compiled_llm.chat.conversation import Json, Tool
from compiled_llm.chat.scanner import Reader, Scanner
from compiled_llm.engine.reading import Reading
from compiled_llm.requests.thoughts import Stage, ThoughtTags

if TYPE_CHECKING:  # These import llguidance.
    from compiled_llm.chat.rules import Rules
    from compiled_llm.engine.grammar import GrammarCompiler

Tools = Mapping[str, Tool]
# A tool's name, and the arguments.
Call = tuple[str, Json]
NAME = re.compile(r"[\w.:-]+")


class Format:
    # vLLM's names for its parser.
    names: ClassVar[tuple[str, ...]]
    # A pattern that the templates of such models have in their source.
    sign: ClassVar[str]
    # What begins calls. A grammar uses only the first.
    openers: ClassVar[tuple[str, ...]]
    # The other tags of a call, which a tokenizer may count as special.
    tags: ClassVar[tuple[str, ...]] = ()
    # Tokens with which the model hands over to the tools.
    stop_tags: ClassVar[tuple[str, ...]] = ()
    # What stands between one call and the next opener. None if one opener begins them all.
    between: str | None = "\n"

    def __init__(self, source: str, thoughts: ThoughtTags | None) -> None:
        """`source` is that of the chat template."""
        self.thoughts = thoughts

    def read_calls(self, scanner: Scanner, opener: str, tools: Tools) -> Reader[None]:
        """Reads what follows an opener. If it begins no call, the opener was plain text."""
        raise NotImplementedError

    def read_untagged(self, scanner: Scanner, tools: Tools, is_held: bool) -> Reader[None]:
        """Reads any calls that begin the answer with no opener."""
        yield from ()

    def write(self, calls: list[Call]) -> str:
        """As the model would write them."""
        raise NotImplementedError

    def call_rule(self, rules: "Rules", name: str, schema: Json | None) -> str:
        """Lark for one call, less the opener. Without a schema, its arguments are free."""
        raise NotImplementedError

    def block_rule(self, rules: "Rules", call: str, several: bool) -> str:
        """Lark for all that follows an opener."""
        return call

    def forced_rule(self, rules: "Rules", call: str, several: bool) -> str:
        block = f"{rules.literal(self.openers[0])} {self.block_rule(rules, call, several)}"
        if not several or self.between is None:
            return block
        return f"{block} ({rules.literal(self.between)} {block})*"

    def auto_rule(self, rules: "Rules", call: str, several: bool) -> str:
        """Lark for any text, in which the calls are valid."""
        block = f"{rules.up_to(self.openers[0])} {self.block_rule(rules, call, several)}"
        return f"({block}){'*' if several else '?'} {rules.any_text}"

    def answer_rule(self, rules: "Rules", answer: str) -> str:
        """Lark for a reply that gives an answer where it could have called."""
        return answer

    def frame(self, grammars: "GrammarCompiler", stage: Stage, has_calls: bool) -> str | None:
        """Lark for what may stand around the grammar of calls, or around that of a plain answer."""
        return self.thoughts and grammars.thoughts_first(self.thoughts, stage)

    def markers(self, has_calls: bool) -> tuple[str, ...]:
        """All that the reader looks for."""
        return (*(self.thoughts or ()), *((*self.openers, *self.tags) if has_calls else ()))

    def reading(self, stage: Stage) -> Reading:
        if self.thoughts is None or stage is None:
            return Reading()
        opening = self.thoughts.open if stage == "optional" else None
        return Reading(thoughts_open=opening, thoughts_close=(self.thoughts.close,))

    def primer(self, turn: str, content: str) -> str:
        """The reply so far, from the prompt's last turn, and from any content that the reply continues."""
        if self.thoughts is not None:
            opening, close = self.thoughts
            if turn.count(opening) > content.count(opening):
                return turn[turn.index(opening) :]
            if turn.count(close) > content.count(close):
                return opening + turn[turn.index(close) :]
        return content

    def adapt(self, messages: list[Json]) -> list[Json]:
        """Meets any demand that this format's templates have of their own."""
        return messages

    def read(self, scanner: Scanner, tools: Tools, is_held: bool) -> Reader[None]:
        """Reads a whole reply. `is_held` says that a grammar holds its calls."""
        if self.thoughts is not None:
            scanner.stage = "optional"
            if (yield from scanner.take(self.thoughts.open)):
                scanner.stage = "open"
                yield from scanner.skip_space()
                yield from scanner.prose("thought", self.thoughts.close)
                scanner.stage = None
                yield from scanner.skip_space()
            scanner.stage = None
        if tools:
            start = scanner.at
            yield from self.read_untagged(scanner, tools, is_held)
            if scanner.num_calls:
                yield from scanner.skip_space()
            else:
                scanner.at = start
        openers = self.openers[: 1 if is_held else None] if tools else ()
        while opener := (yield from scanner.prose("text", *openers)):
            start, num_calls = scanner.at, scanner.num_calls
            yield from self.read_calls(scanner, opener, tools)
            if scanner.num_calls > num_calls:
                yield from scanner.skip_space()
            else:
                scanner.at = start
                scanner.say("text", scanner.prose_end, start)
            if scanner.is_overworked:
                openers = ()


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def from_json(text: str, otherwise: Any = None) -> Any:
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return otherwise
    return value


def read_json_arguments(scanner: Scanner, name: str) -> Reader[bool]:
    """Reads a call whose name is known. False if no object comes next, so that there is no call."""
    if not (NAME.fullmatch(name) and (yield from scanner.sees("{"))):
        return False
    scanner.begin_call(name)
    _, is_whole = yield from scanner.json_value(scanner.add_arguments)
    scanner.end_call(is_whole)
    return True


def read_json_call(scanner: Scanner, only: Tools | None = None) -> Reader[bool]:
    """Reads an object with a name and arguments. False if none comes next, or it names none of `only`."""
    start = scanner.at
    if not (yield from scanner.sees("{")):
        return False
    name = yield from _name_before_arguments(scanner)
    if name is not None and only is not None and name not in only:
        return False
    streamed = name is not None and (yield from read_json_arguments(scanner, name))
    scanner.at = start
    text, _ = yield from scanner.json_value()
    if streamed:
        return True
    # Not in the usual order, so it can be read only as a whole.
    call = from_json(text, {})
    name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
    if not isinstance(name, str) or (only is not None and (name not in only or arguments is None)):
        return False
    scanner.begin_call(name)
    scanner.add_arguments(arguments if isinstance(arguments, str) else as_json(arguments or {}))
    scanner.end_call(True)
    return True


def _name_before_arguments(scanner: Scanner) -> Reader[str | None]:
    for marker in ("{", '"name"', ":", '"'):
        if not (yield from scanner.take(marker)):
            return None
    name, _ = yield from scanner.until('"')
    for markers in ([","], ['"arguments"', '"parameters"'], [":"]):
        if not (yield from scanner.take(*markers)):
            return None
    return name
