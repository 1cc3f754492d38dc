"""Token masks that keep an output inside a grammar, through llguidance. Imported on first use."""

import json
import logging
from collections.abc import Collection
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, gbnf_to_lark

from compiled_llm.requests.inputs import RequestError
from compiled_llm.requests.structured_outputs import StructuredOutputsParams
from compiled_llm.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

ANY_TEXT = "/(?s:.*)/"
# With free whitespace, a small model may write nothing else until it runs out of tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Verbose errors quote the grammar and the output, which must stay out of the logs.
_LIMITS = LLParserLimits(verbose_errors=False)


class Grammar:
    """One sequence's place in its grammar. Once that is complete, only end-of-sequence is allowed."""

    def __init__(self, matcher: LLMatcher, mask: bytes, quiet: bool = False) -> None:
        self._matcher = matcher
        self.mask = mask
        self._quiet = quiet

    def copy(self, quiet: bool = False) -> "Grammar":
        """A quiet copy does not log its failure."""
        return Grammar(self._matcher.deep_copy(), self.mask, quiet)

    @property
    def has_failed(self) -> bool:
        return self._matcher.is_error()

    def is_ready(self, at_least: float = 0.0) -> bool:
        """Whether the mask for the next token is known."""
        return True

    def advance(self, token_id: int) -> bool:
        """False if the grammar cannot go on, as when it proves too complex halfway."""
        if self._matcher.consume_token(token_id):
            self.mask = self._matcher.compute_bitmask()
        if self._matcher.is_error() and not self._quiet:
            logger.warning("A structured output failed: %r", self._matcher.get_error().partition("\n")[0])
        return not self._matcher.is_error()


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        if not eos_token_ids:
            raise RequestError("structured_outputs needs a model that has an end-of-sequence token")
        self._tokenizer = tokenizer
        size = max(vocab_size, tokenizer.vocab_size)
        try:
            self._tokens = LLTokenizer(tokenizer.to_json(), n_vocab=size, eos_token=sorted(eos_token_ids))
        except ValueError as error:
            raise RequestError(f"structured_outputs cannot work with this tokenizer: {error}") from None

    def compile(self, params: StructuredOutputsParams) -> Grammar:
        try:
            parts = [{"name": "answer", "lark_grammar": _as_lark(params)}]
            if params.reasoning:
                parts.insert(0, {"lark_grammar": self._reasoning_first(params.reasoning == "open")})
            matcher = LLMatcher(self._tokens, json.dumps({"grammars": parts}), log_level=0, limits=_LIMITS)
        except RequestError:
            raise
        except Exception as error:  # The GBNF reader raises nothing narrower.
            raise RequestError(f"structured_outputs cannot be read: {error!s:.500}") from None
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise RequestError(f"structured_outputs cannot be compiled: {matcher.get_error():.500}")
        return Grammar(matcher, mask)

    def tag(self, text: str) -> str:
        """Lark for a tag such as <think>. A string would not match a token that is reserved for it."""
        token_id = self._tokenizer.token_id(text)
        if token_id is not None and self._tokens.is_special_token(token_id):
            return f"<[{token_id}]>"
        return json.dumps(text)

    def text_up_to(self, rule: str, tag: str) -> str:
        """A Lark rule for any text, through the first occurrence of a tag."""
        end = self.tag(tag)
        return f"{rule}{'' if end.startswith('<') else '[lazy]'}: {ANY_TEXT} {end}"

    def _reasoning_first(self, is_open: bool) -> str:
        thoughts = r"thoughts /\n{0,2}/"
        opening = thoughts if is_open else f"({self.tag('<think>')} {thoughts})?"
        return f"start: {opening} @answer\n{self.text_up_to('thoughts', '</think>')}"


def json_rule(schema: dict[str, Any]) -> str:
    """Lark for the JSON values that a schema allows."""
    return "%json " + json.dumps({"x-guidance": _JSON_STYLE} | schema)


def _as_lark(params: StructuredOutputsParams) -> str:
    if (schema := params.json_schema()) is not None:
        return f"start: {json_rule(schema)}"
    if params.regex is not None:
        return json.loads(LLMatcher.grammar_from_regex(params.regex))["grammars"][0]["lark_grammar"]
    if params.choice is not None:
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in params.choice)
        return f"start: CHOICE\nCHOICE: {choices}"
    assert params.grammar is not None
    return gbnf_to_lark.any_to_lark(params.grammar)
