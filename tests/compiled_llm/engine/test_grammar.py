"""Grammars without an engine. The tokenizer has a token for each byte."""

import itertools
import json
import multiprocessing
import random
import re
from typing import Literal
from unittest.mock import Mock

import pydantic
import pytest

from compiled_llm import RequestError, StructuredOutputsParams
from compiled_llm.engine.grammar import GrammarCompiler
from compiled_llm.engine.grammar_pool import MAX_IDLE_WORKERS
from compiled_llm.tokenizer import Tokenizer
from tests.support.fake_engines import EOS, VOCAB
from tests.support.grammars import HOSTILE_FORMS, ref_chain, rule_chain


@pytest.fixture(scope="module")
def compiler(tiny_llama):
    compiler = GrammarCompiler(Tokenizer(tiny_llama), VOCAB, [EOS])
    yield compiler
    compiler.close()


def start(compiler, **form):
    return compiler.compile(StructuredOutputsParams(**form)).start()


def allowed(grammar):
    bits = int.from_bytes(grammar.mask, "little")
    return [token_id for token_id in range(VOCAB) if bits >> token_id & 1]


def follow(compiler, grammar, text):
    for token_id in compiler._tokenizer.encode(text, add_special_tokens=False):
        if token_id not in allowed(grammar):
            return False
        grammar.advance(token_id)
    return True


def accepts(compiler, text, **form):
    grammar = start(compiler, **form)
    return follow(compiler, grammar, text) and EOS in allowed(grammar) and not grammar.has_failed


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= start "!"\nstart ::= "go" | "wait"', "go!", "go"),
        ('root ::= a-b a_b A-b\na-b ::= "1"\na_b ::= "2"\nA-b ::= "3"', "123", "111"),
        ('# start: "x"\n\nroot ::= "a#b" [#] # "c"\n  | "start:"', "a#b#", "a#b#c"),
        ('root ::= word "s" tail\nword ::= [a-z]{1,4}\ntail ::= "." | "," tail', "ass,.", "s."),
        (r'root ::= "\u00e9\x41\U0001F600\x7f\"" [\x00-\x1f/\]^-] [^a&&b] .', 'éA😀\x7f"]c\n', "é"),
        ('root ::= | "(" root ")" root', "(())()", "(()"),
        ('root ::= "a"{ 2, } "b"{2}\r\n', "aaabb", "abb"),
        ('?start: side "#" side\nside: "port" | "bow"', "port#bow", "port"),
        ('// root ::= "a"\n# root ::= "a"\nword: "a ::= b"\n!start: word', "a ::= b", "a"),
    ],
)
def test_gbnf_and_lark_are_told_apart_and_followed(compiler, grammar, good, bad):
    assert accepts(compiler, good, grammar=grammar) and not accepts(compiler, bad, grammar=grammar)


@pytest.mark.parametrize("recursive", [False, True])
def test_gbnf_has_exactly_the_sentences_that_it_spells(compiler, recursive):
    def expression(depth):
        """As GBNF and as a regex."""
        if depth == 0:
            return rng.choice([('"a"', "a"), ('"ab"', "ab"), ('"ba"', "ba"), ("[ab]", "[ab]"), ("[^a]", "b")])
        (left, left_regex), (right, right_regex) = expression(depth - 1), expression(depth - 1)
        joint, count = rng.choice(["", "|"]), rng.choice(["", "*", "+", "?", "{1,2}"])
        return f"({left} {joint} {right}){count}", f"(?:{left_regex}{joint}{right_regex}){count}"

    rng = random.Random(0)
    texts = ["".join(each) for size in range(5) for each in itertools.product("ab", repeat=size)]
    for _ in range(6):
        (head, head_regex), (tail, tail_regex) = expression(2), expression(1)
        grammar = f"root ::= head tail {'| [c] root' * recursive}\nhead ::= {head}\ntail ::= {tail}"
        expected = [text for text in texts if re.fullmatch(head_regex + tail_regex, text)]
        assert [text for text in texts if accepts(compiler, text, grammar=grammar)] == expected, grammar


class Node(pydantic.BaseModel):
    kind: Literal["leaf", "branch"]
    children: list["Node"]


def test_large_ordinary_grammars_work(compiler):
    tree = {"kind": "branch", "children": [{"kind": "leaf", "children": []}]}
    assert accepts(compiler, json.dumps(tree), json=Node.model_json_schema())
    assert accepts(compiler, '{"a": {}}', json=ref_chain(300))
    assert accepts(compiler, "a" * 300 + "b", grammar=rule_chain(300))
    assert accepts(compiler, "item 4999", choice=[f"item {index}" for index in range(5000)])
    words = " | ".join(f'"w{index}"' for index in range(3000))
    assert accepts(compiler, "(w2999)", grammar=f'root ::= "(" root ")" | {words}')


@pytest.mark.parametrize("make_form", HOSTILE_FORMS)
def test_any_grammar_is_followed_or_refused(compiler, make_form):
    rng = random.Random(make_form.__name__)
    for size in (rng.randrange(2, 9), rng.randrange(30, 300), rng.randrange(3000, 5000)):
        try:
            grammar = start(compiler, **make_form(size))
        except RequestError:
            continue
        for _ in range(3):
            grammar.advance(rng.choice(allowed(grammar)))
        assert allowed(grammar) == [EOS] if grammar.has_failed else allowed(grammar)
    assert accepts(compiler, "ok", regex="ok")


def test_each_limit_is_named(compiler):
    cycle, doubled = {}, {}
    cycle["items"] = cycle
    for _ in range(50):
        doubled = {"anyOf": [doubled, doubled]}
    for schema, message in (
        (ref_chain(3000), "of stack"),
        (cycle, "contains itself"),
        (doubled, "longer than"),
    ):
        with pytest.raises(RequestError, match=message):
            start(compiler, json=schema)


@pytest.mark.slow
def test_a_mask_that_would_take_gigabytes_fails_alone(compiler):
    bomb = 'start: "x" RUN{40000} | "y" /[0-9]{3}/\nRUN: /a{10000}/'
    spoiler, other = (start(compiler, grammar=bomb) for _ in range(2))
    assert follow(compiler, other, "y1")
    assert follow(compiler, spoiler, "x") and spoiler.has_failed and allowed(spoiler) == [EOS]
    assert follow(compiler, other, "23") and allowed(other) == [EOS] and not other.has_failed


def test_a_sequence_that_exhausts_the_lexer_fails_alone(compiler):
    spoiler, other = (start(compiler, regex="x" + "[a-z]?" * 3000 + "|y[0-9]{3}") for _ in range(2))
    assert follow(compiler, other, "y1")
    assert follow(compiler, spoiler, "x") and spoiler.has_failed
    assert follow(compiler, other, "23") and allowed(other) == [EOS] and not other.has_failed


def test_processes_are_few_and_a_waiting_grammar_outlives_its_own(compiler):
    waiting, running = start(compiler, regex="[ab]c"), start(compiler, regex="[de]f")
    assert follow(compiler, running, "d")
    for index in range(3 * MAX_IDLE_WORKERS):
        start(compiler, choice=[str(index)])
    assert sum(worker.is_idle for worker in compiler._pool._workers.values()) == MAX_IDLE_WORKERS
    assert follow(compiler, waiting, "ac") and follow(compiler, running, "f")
    assert allowed(waiting) == allowed(running) == [EOS] and not waiting.has_failed


def test_killed_processes_are_replaced(compiler):
    grammar = start(compiler, regex="[ab]{3}")
    assert follow(compiler, grammar, "a") and not grammar.has_failed
    compiler._pool._process.terminate()
    compiler._pool._process.wait()
    assert follow(compiler, grammar, "ba") and allowed(grammar) == [EOS] and not grammar.has_failed
    assert accepts(compiler, "new", regex="new")


def test_a_process_that_cannot_start_fails_its_sequence(compiler, monkeypatch):
    grammar = start(compiler, regex="[ab]{3}")
    monkeypatch.setattr(compiler._pool, "take", Mock(side_effect=OSError("Too many open files")))
    assert follow(compiler, grammar, "a") and grammar.has_failed and allowed(grammar) == [EOS]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_both_sides_of_a_fork_go_on(compiler):
    grammar = start(compiler, regex="[ab]{3}")
    assert follow(compiler, grammar, "a")

    def finish():
        assert follow(compiler, grammar, "ba") and allowed(grammar) == [EOS] and not grammar.has_failed

    child = multiprocessing.get_context("fork").Process(target=finish, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    finish()
