"""What the engine must know of a chat reply in order to make its text."""

from typing import NamedTuple


class Reading(NamedTuple):
    # Special tokens that stay in the text although the others are skipped.
    kept_token_ids: frozenset[int] = frozenset()
    # What begins the thoughts at the start of the output. None if the output starts inside them.
    thoughts_open: str | None = None
    # Any of these ends them. Empty if there can be none.
    thoughts_close: tuple[str, ...] = ()


class AnswerFinder:
    """Finds where a growing text gets past its thoughts. Stop strings apply only from there."""

    def __init__(self, reading: Reading) -> None:
        self.start: int | None = None if reading.thoughts_close else 0
        # Whether it is too early to tell if there are thoughts.
        self.is_undecided = self.start is None and reading.thoughts_open is not None
        self.num_thought_tokens = 0
        self._reading = reading
        self._end_of_thoughts: int | None = None

    def follow(self, text: str, num_new: int, num_tokens: int, is_last: bool) -> None:
        """Call it after each token, for as long as `start` is None."""
        if self.is_undecided:
            opening, head = self._reading.thoughts_open or "", text.lstrip()
            if len(head) < len(opening) and opening.startswith(head) and not is_last:
                return
            self.is_undecided = False
            if not head.startswith(opening):
                self.start = 0
                return
        if self._end_of_thoughts is None:
            self.num_thought_tokens = num_tokens
            for close in self._reading.thoughts_close:
                if (at := text.find(close, max(len(text) - num_new - len(close), 0))) >= 0:
                    self._end_of_thoughts = at + len(close)
        # The blank lines after the thoughts are layout, which a stop such as "\n" is not meant for.
        if self._end_of_thoughts is not None and (answer := text[self._end_of_thoughts :].lstrip()):
            self.start = len(text) - len(answer)
