"""The text and log-probabilities of one sequence's output."""

from collections.abc import Iterable
from typing import cast

from compiled_llm.engine.detokenizer import Detokenizer
from compiled_llm.engine.reading import AnswerFinder, Reading
from compiled_llm.engine.sequence import Sequence
from compiled_llm.engine.stops import find_stop, safe_length
from compiled_llm.requests.outputs import CompletionOutput, Logprob
from compiled_llm.requests.sampling_params import SamplingParams
from compiled_llm.tokenizer import Tokenizer
from model_executor.step import TokenLogprobs


class Completion:
    def __init__(
        self,
        index: int,
        sequence: Sequence,
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        context: list[int],
        reading: Reading,
    ) -> None:
        """With no tokenizer there is no text. `context` has the tokens whose text the output continues."""
        self.index = index
        self.sequence = sequence
        self.num_tokens = 0
        self.last_token_time: float | None = None
        self._params = params
        self._stops = cast(list[str], params.stop or [])
        self._tokenizer = tokenizer
        self._detokenizer = (
            Detokenizer(tokenizer, context, params.skip_special_tokens, reading.kept_token_ids)
            if tokenizer
            else None
        )
        self.answer = AnswerFinder(reading)
        self._text = ""
        self._logprobs: list[dict[int, Logprob]] = []
        self._cumulative_logprob = 0.0
        self._num_sent_tokens = 0
        self._num_sent_characters = 0

    def catch_up(self, logprobs: Iterable[TokenLogprobs]) -> str | None:
        """Takes in the sequence's new tokens. Returns the stop string that they complete, if any.

        Tokens after a stop string, and entries beyond the last token, are dropped.
        """
        entries, token_ids, first = iter(logprobs), self.sequence.token_ids, self.sequence.num_prompt_tokens
        for token_id in token_ids[first + self.num_tokens :]:
            self.num_tokens += 1
            if entry := next(entries, None):
                self._logprobs.append(logprob_table(entry, self._tokenizer))
                self._cumulative_logprob += entry.logprob
            if stop := self._add_text(token_id):
                return stop
        return None

    def take_output(self) -> CompletionOutput:
        """Everything that no earlier call returned."""
        sequence, first, last = self.sequence, self._num_sent_tokens, self.num_tokens
        if sequence.finish_reason is not None or not self._stops:
            end = len(self._text)
        elif self.answer.is_undecided:
            end = 0
        elif self._params.include_stop_str_in_output:
            end = len(self._text)
        else:
            end = max(safe_length(self._text, self._stops), self._num_sent_characters)
        has_logprobs = self._params.logprobs is not None
        output = CompletionOutput(
            index=self.index,
            text=self._text[self._num_sent_characters : end],
            token_ids=sequence.token_ids[
                sequence.num_prompt_tokens + first : sequence.num_prompt_tokens + last
            ],
            cumulative_logprob=self._cumulative_logprob if has_logprobs else None,
            logprobs=self._logprobs[first:last] if has_logprobs else None,
            finish_reason=sequence.finish_reason,
            stop_reason=sequence.stop_reason,
        )
        self._num_sent_tokens, self._num_sent_characters = last, end
        return output

    def _add_text(self, token_id: int) -> str | None:
        if self._detokenizer is None:
            return None
        reason = self.sequence.finish_reason
        if reason is not None and self.num_tokens < self.sequence.num_output_tokens:
            reason = None  # It belongs to the last token.
        keeps_stop = self._params.include_stop_str_in_output
        new_text = self._detokenizer.add(token_id) if reason != "stop" or keeps_stop else ""
        if reason is not None:
            new_text += self._detokenizer.flush()
        self._text += new_text
        num_new = len(new_text)
        if self.answer.start is None:
            self.answer.follow(self._text, num_new, self.num_tokens, reason is not None)
            num_new = len(self._text)
        start = self.answer.start
        if not self._stops or start is None or self.num_tokens <= self._params.min_tokens:
            return None
        match = find_stop(self._text[start:], num_new, self._stops)
        if match is None:
            return None
        self._text = self._text[: start + (match.end if keeps_stop else match.start)]
        return match.string


def logprob_table(entry: TokenLogprobs, tokenizer: Tokenizer | None) -> dict[int, Logprob]:
    """The token at a position first, then the likeliest others."""
    ranks = range(1, len(entry.top_token_ids) + 1)
    scores = {entry.token_id: (entry.logprob, entry.rank)}
    scores.update(zip(entry.top_token_ids, zip(entry.top_logprobs, ranks, strict=True), strict=True))
    return {
        token_id: Logprob(logprob, rank, tokenizer.token_text(token_id) if tokenizer else None)
        for token_id, (logprob, rank) in scores.items()
    }
