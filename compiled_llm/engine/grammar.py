"""Token masks that keep an output inside a grammar. Imported on first use.

Worker processes compute the masks. A step waits for them only briefly, and then runs without the sequences
whose masks are late, so a grammar's cost falls on the requests that use it.
"""

import itertools
import json
import logging
import re
import time
import weakref
import zlib
from collections.abc import Collection
from concurrent.futures import Future, wait
from dataclasses import dataclass

from compiled_llm.engine.grammar_gbnf import is_gbnf
from compiled_llm.engine.grammar_lark import ANY_TEXT, as_lark
from compiled_llm.engine.grammar_pool import Answer, Source, Worker, WorkerPool
from compiled_llm.requests.inputs import RequestError
from compiled_llm.requests.structured_outputs import Framed, StructuredOutputsParams
from compiled_llm.requests.thoughts import THINK, Stage, ThoughtTags
from compiled_llm.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# A step waits for masks this many seconds, or this share of the last step's time if that is more.
_PATIENCE = 0.01
_PATIENCE_SHARE = 0.25
_keys = itertools.count()
# What a tokenizer may have reserved a token for.
TAG = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")


@dataclass(frozen=True)
class CheckedGrammar:
    """All that waiting sequences hold of a grammar that is known to compile."""

    pool: WorkerPool
    source: Source
    zipped_first_mask: bytes
    eos_bits: int

    @property
    def first_mask(self) -> bytes:
        return zlib.decompress(self.zipped_first_mask)

    @property
    def eos_mask(self) -> bytes:
        return self.eos_bits.to_bytes(len(self.first_mask), "little")

    def start(self) -> "Grammar":
        return Grammar(self)


class Grammar:
    """One sequence's place in its grammar. Once that is complete or has failed, the output must end."""

    def __init__(self, checked: CheckedGrammar) -> None:
        self._checked = checked
        self._key = next(_keys)
        self._token_ids: list[int] = []
        # Both from the first token on.
        self._worker: Worker | None = None
        self._next: Future[Answer] | None = None
        self._sampled_time = self._deadline = 0.0
        self._is_copy = False

    @property
    def has_failed(self) -> bool:
        """Whether the grammar cannot go on, as when it proves too complex halfway."""
        answer = self._answer()
        if answer is not None and answer.error and not self._is_copy:
            logger.warning("A structured output failed: %r", answer.error.partition("\n")[0])
        return answer is not None and bool(answer.error)

    @property
    def mask(self) -> bytes:
        self._sampled_time = time.monotonic()
        if (answer := self._answer()) is None:
            return self._checked.first_mask
        return self._checked.eos_mask if answer.error else answer.mask

    def is_ready(self, at_least: float = 0.0) -> bool:
        """Whether the mask is known, after waiting for as long as a step may, or `at_least` seconds."""
        if self._worker is None or self._next is None or self._next.done():
            return True
        if not self._worker.is_alive and not self._next.done():
            # Unless its own compiling ended the worker, another sequence did.
            loaded = self._worker.loaded
            self._next = loaded if loaded.done() and loaded.result().error else self._replay()
        return bool(wait([self._next], max(self._deadline - time.monotonic(), at_least)).done)

    def advance(self, token_id: int) -> None:
        """Starts the work on the next mask."""
        last, now = self._answer(), time.monotonic()
        if last is not None and last.error:
            return
        patience = max(_PATIENCE, _PATIENCE_SHARE * (now - self._sampled_time))
        # After a slow mask, the next is not waited for at all.
        self._deadline = now if last is not None and last.seconds > patience else now + patience
        self._token_ids.append(token_id)
        if self._worker is None:
            self._next = self._replay()
        else:
            self._next = self._worker.ask("advance", self._key, [token_id])

    def copy(self) -> "Grammar":
        """A copy to try tokens on."""
        copy = Grammar(self._checked)
        copy._token_ids, copy._next = self._token_ids[:], self._next
        copy._sampled_time, copy._is_copy = time.monotonic(), True
        if self._worker is not None:
            copy._join(self._worker, self._key)
        return copy

    def _replay(self) -> Future[Answer]:
        """Makes a matcher, and gives it all tokens so far."""
        try:
            worker = self._checked.pool.take(self._checked.source, self)
        except (OSError, EOFError, RuntimeError) as error:  # Too many files or threads must not end the step.
            failed: Future[Answer] = Future()
            failed.set_result(Answer(b"", f"no process could be started for it: {error}", 0.0))
            return failed
        self._join(worker, None)
        return worker.ask("advance", self._key, self._token_ids[:])

    def _join(self, worker: Worker, original: int | None) -> None:
        self._worker = worker
        worker.users.add(self)
        worker.tell("copy", original, self._key)
        weakref.finalize(self, worker.tell, "drop", self._key)

    def _answer(self) -> Answer | None:
        while not self.is_ready(at_least=_PATIENCE):
            pass
        return None if self._next is None else self._next.result()


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        if not eos_token_ids:
            raise RequestError("structured_outputs needs a model that has an end-of-sequence token")
        self._tokenizer = tokenizer
        size = max(vocab_size, tokenizer.vocab_size)
        self._pool = WorkerPool(tokenizer.to_json(), size, sorted(eos_token_ids))
        self._eos_bits = sum(1 << token_id for token_id in eos_token_ids)
        self._checked: weakref.WeakValueDictionary[Source, CheckedGrammar] = weakref.WeakValueDictionary()

    def compile(self, params: StructuredOutputsParams) -> CheckedGrammar:
        try:
            parts = [{"name": "answer", "lark_grammar": as_lark(params)}]
        except RequestError:
            raise
        except (TypeError, ValueError) as error:  # A value that JSON lacks, or text that is not Unicode.
            raise RequestError(f"structured_outputs cannot be read: {error!s:.500}") from None
        frame = params.frame if isinstance(params, Framed) else None
        if frame := frame or self.thoughts_first(THINK, params.reasoning):
            parts.insert(0, {"lark_grammar": frame})
        source = Source(json.dumps({"grammars": parts}), is_gbnf(params.grammar or ""))
        return self._checked.get(source) or self._checked.setdefault(source, self._check(source))

    def close(self) -> None:
        self._pool.close()

    def literal(self, text: str) -> str:
        """Lark for a text with tags such as <think>. A string would not match a token reserved for one."""
        terms, plain = [], ""
        for part in TAG.split(text):
            token_id = self._tokenizer.token_id(part) if TAG.fullmatch(part) else None
            if token_id in self._pool.special_token_ids:
                terms += [plain and json.dumps(plain, ensure_ascii=False), f"<[{token_id}]>"]
                plain = ""
            else:
                plain += part
        return " ".join(filter(None, [*terms, plain and json.dumps(plain, ensure_ascii=False)]))

    def text_up_to(self, rule: str, tag: str) -> str:
        """A Lark rule for any text, through the first occurrence of a tag."""
        end = self.literal(tag)
        return f"{rule}{'' if end.startswith('<') else '[lazy]'}: {ANY_TEXT} {end}"

    def thoughts_first(self, tags: ThoughtTags, stage: Stage) -> str | None:
        """The frame of a form that comes after the model's thoughts."""
        if stage is None:
            return None
        thoughts = r"thoughts /\n{0,2}/"
        opening = thoughts if stage == "open" else f"({self.literal(tags.open)} {thoughts})?"
        return f"start: {opening} @answer\n{self.text_up_to('thoughts', tags.close)}"

    def _check(self, source: Source) -> CheckedGrammar:
        mask, error, _ = self._pool.first_answer(source)
        if error:
            raise RequestError(f"structured_outputs cannot be compiled: {error:.500}")
        return CheckedGrammar(self._pool, source, zlib.compress(mask, 1), self._eos_bits)
