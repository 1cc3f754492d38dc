"""Turns a text, or a pair, into the tokens that a pooling model is given."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from compiled_llm.requests.inputs import RequestError
from compiled_llm.tokenizer import Tokenizer
from model_executor.models.pooling.spec import Encoder


class Tokens(NamedTuple):
    ids: list[int]
    # Empty if all are 0.
    types: Sequence[int] = ()


def tokenize(
    tokenizer: Tokenizer, text: str, pair: str | None, limit: int | None, add_special_tokens: bool
) -> Tokens:
    """Truncates as Transformers does: special tokens stay, and the longer of two texts is cut first."""
    encoding = tokenizer.encode_pair(text, pair, add_special_tokens)
    tokens = Tokens(encoding.ids, encoding.type_ids if pair is not None and tokenizer.has_token_types else ())
    if limit is None or len(tokens.ids) <= limit:
        return tokens
    owners = encoding.sequence_ids
    counts = Counter(owners)
    if (room := limit - counts[None]) < (least := 1 if pair is None else 2):
        raise RequestError(
            f"truncate_prompt_tokens must be at least {counts[None] + least}, to leave room for text"
        )
    shorter, longer = sorted((0, 1), key=counts.__getitem__)
    left = {shorter: min(counts[shorter], room // 2)}
    left[longer] = room - left[shorter]
    kept = [True] * len(owners)
    for index in reversed(range(len(owners))) if tokenizer.truncates_left else range(len(owners)):
        if (owner := owners[index]) is not None:
            kept[index] = left[owner] > 0
            left[owner] -= 1
    return Tokens(*(list(itertools.compress(each, kept)) for each in tokens))


def count_prompt_tokens(tokenizer: Tokenizer, prompt: str, add_special_tokens: bool) -> int:
    """With the special tokens before it, but not the one that ends a text."""
    ids = tokenizer.encode_pair(prompt, None, add_special_tokens).ids
    return len(ids) - (bool(ids) and tokenizer.is_special(ids[-1]))


def as_numbers(tokens: Tokens, encoder: Encoder) -> list[int]:
    """In the form that `Encoder` describes."""
    numbers, step = tokens.ids[:], encoder.vocab_size
    while len(numbers) > 1 and numbers[-1] == encoder.trailing_id:
        numbers.pop()
    if encoder.has_token_types and tokens.types:
        numbers = [number + step * bool(kind) for number, kind in zip(numbers, tokens.types, strict=False)]
    if encoder.uncounted_id in tokens.ids:
        so_far = itertools.accumulate(token_id == encoder.uncounted_id for token_id in tokens.ids)
        numbers = [number + 2 * step * count for number, count in zip(numbers, so_far, strict=False)]
    return numbers
