"""Finds where each token begins in the text of a choice."""

import codecs

from compiled_llm.server.large_json import paced
from compiled_llm.tokenizer import Tokenizer


class TextOffsets:
    """Counts characters. Tokens that share one all begin where it does."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0

    def of_prompt(self, token_ids: list[int], text: str) -> list[int]:
        """The tokens may hold what the text does not: a start-of-sequence token, or a space before a word."""
        offsets = []
        for token_id in paced(token_ids):
            piece = self._read(token_id)
            offsets.append(min(self._length, len(text)))
            if not text.startswith(piece, self._length):
                piece = "" if self._tokenizer.is_special(token_id) else piece.removeprefix(" ")
            self._length += len(piece)
        self._decoder.reset()
        self._length = len(text)
        return offsets

    def of_output(self, token_ids: list[int]) -> list[int]:
        offsets = []
        for token_id in paced(token_ids):
            skipped = self._skip_special_tokens and self._tokenizer.is_special(token_id)
            piece = "" if skipped else self._read(token_id)
            offsets.append(self._length)
            self._length += len(piece)
        return offsets

    def _read(self, token_id: int) -> str:
        """The characters that the token completes."""
        data = self._tokenizer.token_bytes(token_id)
        if data and not 0x80 <= data[0] < 0xC0:
            # It continues no character, so one that was left incomplete comes before it.
            self._length += len(self._decoder.decode(b"", final=True))
        return self._decoder.decode(data)
