"""Translates llama.cpp's GBNF to Lark.

Lark reads text with a greedy lexer, and GBNF has none: with `[a-z]+` as a terminal, `[a-z]+ "s"` could never
end. So a grammar without recursion becomes one terminal, and any other has a terminal for each character.
llguidance's own translation makes a terminal of every rule that it can, and so changes the language.
"""

import graphlib
import json
import re

from compiled_llm.requests.inputs import RequestError

_SPACE = r"(?:\s|#[^\r\n]*+)*+"
_OPENING = re.compile(rf"{_SPACE}[\w-]++{_SPACE}::=")
_TOKEN = re.compile(
    rf"{_SPACE}(?:(?P<head>[\w-]++){_SPACE}::=|(?P<name>[\w-]++)"
    r'|"(?P<text>(?:[^"\\]|\\.)*+)"'
    r"|\[(?P<set>(?:[^\]\\]|\\.)*+)\]"
    r"|(?P<sign>[.()|*+?]|\{[\d\s,]*+\}))" + _SPACE,
    re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|\\.|[^\\]"
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


def is_gbnf(grammar: str) -> bool:
    return _OPENING.match(grammar) is not None


def gbnf_as_lark(grammar: str) -> str:
    rules = _read_rules(grammar)
    uses = {name: [text for kind, text in body if kind == "name"] for name, body in rules.items()}
    for name in ("root", *(name for names in uses.values() for name in names)):
        if name not in rules:
            raise _unreadable(f"it has no rule {name!r:.80}")
    try:
        graphlib.TopologicalSorter(uses).prepare()
        is_recursive = False
    except graphlib.CycleError:
        is_recursive = True
    # GBNF's names may be any that Lark reserves, or differ only in case.
    names = {name: f"{'rule' if is_recursive else 'RULE'}_{index}" for index, name in enumerate(rules)}

    def translate(kind: str, text: str) -> str:
        if kind == "name":
            return names[text]
        if kind == "set":
            return _character_set(text)
        if kind == "text":
            characters = [_unescape(each) for each in re.findall(_CHARACTER, text, re.DOTALL)]
            if is_recursive and len(characters) > 1:
                return f"({' '.join(map(json.dumps, characters))})"
            return json.dumps("".join(characters))
        return "/(?s:.)/" if text == "." else "".join(text.split())

    lines = (f"{names[name]}: {' '.join(translate(*each) for each in body)}" for name, body in rules.items())
    return "\n".join([f"start: {names['root']}", *lines])


def _read_rules(grammar: str) -> dict[str, list[tuple[str, str]]]:
    """The kind and text of each token of each rule."""
    rules: dict[str, list[tuple[str, str]]] = {}
    position = 0
    while position < len(grammar):
        token = _TOKEN.match(grammar, position)
        if token is None or token.lastgroup is None:
            raise _unreadable(f"{grammar[position : position + 40]!r} is not GBNF")
        kind, position = token.lastgroup, token.end()
        if kind == "head":
            body = rules[token[kind]] = []
        else:
            body.append((kind, token[kind]))
    return rules


def _character_set(text: str) -> str:
    members = text.removeprefix("^")
    ranges = "".join(
        "-".join(f"\\x{{{ord(_unescape(end)):x}}}" for end in ends if end) for ends in _RANGE.findall(members)
    )
    return f"/[{'' if members == text else '^'}{ranges}]/"


def _unescape(character: str) -> str:
    if len(character) > 2:
        return chr(int(character[2:], 16))
    if len(character) == 2 and character[1].isalnum() and character[1] not in _ESCAPES:
        raise _unreadable(f"{character} is not an escape of GBNF")
    return _ESCAPES.get(character[1:], character[-1])


def _unreadable(reason: str) -> RequestError:
    return RequestError(f"structured_outputs cannot be read: {reason}")
