"""Turns output tokens into text one at a time, in whole characters."""

import weakref

from compiled_llm.tokenizer import Tokenizer

# What the tokenizer puts for bytes that are not, or not yet, a character.
_INCOMPLETE = "\ufffd"
_MAX_CHARACTER_BYTES = 4
# The texts of the tokens met so far, for each tokenizer and each choice of special tokens.
_TOKEN_TEXTS = weakref.WeakKeyDictionary[Tokenizer, dict[tuple[bool, frozenset[int]], dict[int, str]]]()


class Detokenizer:
    """A token's text depends on those before it: for its leading space, and for the rest of a character.

    So each token is decoded at the end of a short window, and what the window gains is the new text.
    A byte-level decoder only joins bytes, so there a token of whole characters that follows a whole
    character always reads the same, and is looked up.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_token_ids: list[int],
        skip_special_tokens: bool,
        kept_token_ids: frozenset[int] = frozenset(),
    ) -> None:
        self._kept = kept_token_ids if skip_special_tokens else frozenset()
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._window, self._num_shown = self._prompt_context(prompt_token_ids)
        # The window's tokens from here on have come since its text last ended in a whole character.
        self._first_recent = len(self._window)
        self._prompt_text = self._decode(self._window)
        self._joins_bytes = tokenizer.is_byte_level
        self._can_look_up = self._joins_bytes and self._num_shown == len(self._prompt_text)
        self._token_texts = _TOKEN_TEXTS.setdefault(tokenizer, {}).setdefault(
            (skip_special_tokens, self._kept), {}
        )

    def add(self, token_id: int) -> str:
        if self._can_look_up:
            if (text := self._token_texts.get(token_id)) is None:
                text = self._token_texts[token_id] = self._decode([token_id])
            if _INCOMPLETE not in text:
                return text
        self._window.append(token_id)
        text = self._decode(self._window)
        self._can_look_up = self._joins_bytes and not text.endswith(_INCOMPLETE)
        new_text = self._take(text.rstrip(_INCOMPLETE))
        if new_text and not text.endswith(_INCOMPLETE):
            # The prompt's tail stays for a round if it holds the first bytes of a character.
            if not self._prompt_text.endswith(_INCOMPLETE):
                del self._window[: self._first_recent]
                self._num_shown = len(self._decode(self._window))
            self._first_recent = len(self._window)
            self._prompt_text = ""
        return new_text

    def flush(self) -> str:
        """The mark of a character that the output left incomplete, if any."""
        return self._take(self._decode(self._window))

    def _take(self, text: str) -> str:
        # A character that the prompt left incomplete, and the output does not complete, is the prompt's.
        start = max(self._num_shown, len(self._prompt_text) if text.startswith(self._prompt_text) else 0)
        self._num_shown = max(start, len(text))
        return text[start:]

    def _prompt_context(self, prompt_token_ids: list[int]) -> tuple[list[int], int]:
        """The shortest tail of the prompt that begins with a whole character, and its count of whole ones."""
        for size in range(1, min(len(prompt_token_ids), 2 * _MAX_CHARACTER_BYTES) + 1):
            tail = prompt_token_ids[-size:]
            # Some decoders blot out a whole run of byte tokens if its end is incomplete.
            for num_dropped in range(min(size, _MAX_CHARACTER_BYTES)):
                text = self._decode(tail[: size - num_dropped]).rstrip(_INCOMPLETE)
                if text and not text.startswith(_INCOMPLETE):
                    return tail, len(text)
        return [], 0

    def _decode(self, token_ids: list[int]) -> str:
        if self._kept.isdisjoint(token_ids):
            return self._tokenizer.decode(token_ids, self._skip_special_tokens)
        is_special = self._tokenizer.is_special
        return self._tokenizer.decode(
            [each for each in token_ids if each in self._kept or not is_special(each)]
        )
