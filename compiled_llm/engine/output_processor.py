"""Turns the sequences that a step advanced into outputs, and hands those to whoever waits for them."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from compiled_llm.engine.completion import Completion
from compiled_llm.engine.metrics import Stats
from compiled_llm.engine.request import Request
from compiled_llm.engine.scheduler import Scheduler
from compiled_llm.engine.sequence import Sequence
from compiled_llm.requests.outputs import RequestOutput
from model_executor.step import StepResult

Listener = Callable[[RequestOutput], None]


@dataclass(slots=True)
class _OpenRequest:
    request: Request
    listener: Listener
    streams: bool
    # By sequence id.
    unfinished: dict[int, Completion]


class OutputProcessor:
    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        self._by_request_id: dict[str, _OpenRequest] = {}
        self._by_sequence_id: dict[int, _OpenRequest] = {}

    @property
    def has_requests(self) -> bool:
        return bool(self._by_request_id)

    def request_of(self, sequence_id: int) -> Request:
        return self._by_sequence_id[sequence_id].request

    def add(self, request: Request, listener: Listener, streams: bool) -> None:
        completions = {completion.sequence.sequence_id: completion for completion in request.completions}
        opened = self._by_request_id[request.request_id] = _OpenRequest(
            request, listener, streams, completions
        )
        self._by_sequence_id.update(dict.fromkeys(completions, opened))

    def process(self, sequences: list[Sequence], result: StepResult, scheduler: Scheduler) -> None:
        now, stats = time.monotonic(), self._stats
        for sequence in sequences:
            sequence_id = sequence.sequence_id
            opened = self._by_sequence_id[sequence_id]
            completion = opened.unfinished[sequence_id]
            if sequence_id in result.prompt_logprobs:
                opened.request.add_prompt_logprobs(result.prompt_logprobs[sequence_id])
            if sequence_id in result.pooled:
                opened.request.pooled = result.pooled[sequence_id]
                self._record_first_token(opened.request, sequence, now)
                self._publish(opened, [completion], now)
                continue
            if (num_before := completion.num_tokens) == sequence.num_output_tokens:
                if sequence.finish_reason is not None:
                    self._publish(opened, [completion], now)
                continue
            if completion.last_token_time is not None:
                stats.observe("inter_token_latency_seconds", now - completion.last_token_time)
            elif opened.request.metrics.first_token_time is None:
                self._record_first_token(opened.request, sequence, now)
            completion.last_token_time = now
            if stop := completion.catch_up(result.logprobs.get(sequence_id, ())):
                scheduler.finish(sequence, "stop", stop)
            stats.generation_tokens += completion.num_tokens - num_before
            if opened.streams or sequence.finish_reason is not None:
                self._publish(opened, [completion], now)

    def abort(self, request_id: str, scheduler: Scheduler) -> None:
        if opened := self._by_request_id.get(request_id):
            for completion in opened.unfinished.values():
                scheduler.finish(completion.sequence, "abort")
            self._publish(opened, list(opened.unfinished.values()), time.monotonic())

    def abort_all(self, scheduler: Scheduler) -> None:
        for request_id in list(self._by_request_id):
            self.abort(request_id, scheduler)

    def requeue(self, scheduler: Scheduler, in_doubt: set[int]) -> None:
        """Hands all requests to a new scheduler, which computes their tokens again and goes on from there.

        Those with a sequence in doubt, and those caught half aborted, are dropped and their calls marked.
        """
        self._by_sequence_id.clear()
        for request_id, opened in list(self._by_request_id.items()):
            request, sequences = opened.request, [each.sequence for each in opened.unfinished.values()]
            if (
                not sequences
                or any(sequence.finish_reason for sequence in sequences)
                or any(each.sequence.sequence_id in in_doubt for each in request.completions)
            ):
                if call := request.completions[0].sequence.call:
                    call.is_lost = True
                del self._by_request_id[request_id]
                self._stats.finish_reasons["error"] += len(sequences)
                continue
            for sequence in sequences:
                sequence.rewind(num_scored=len(request.prompt_logprobs) - 1)
            sequences[0].followers = sequences[1:]
            scheduler.add(sequences[0])
            self._by_sequence_id.update(dict.fromkeys(opened.unfinished, opened))

    def _record_first_token(self, request: Request, sequence: Sequence, now: float) -> None:
        times = request.metrics
        times.first_scheduled_time, times.first_token_time = sequence.first_scheduled_time, now
        self._stats.prompt_tokens += len(request.prompt_token_ids)
        self._stats.observe("time_to_first_token_seconds", now - times.arrival_time)

    def _publish(self, opened: _OpenRequest, completions: list[Completion], now: float) -> None:
        request = opened.request
        for completion in completions:
            if completion.sequence.finish_reason is not None:
                del opened.unfinished[completion.sequence.sequence_id]
                self._by_sequence_id.pop(completion.sequence.sequence_id, None)
                self._stats.finish_reasons[completion.sequence.finish_reason] += 1
        if opened.unfinished:
            if opened.streams:
                opened.listener(request.take_output(completions))
            return
        request.metrics.finished_time = now
        # The listener is told before the request is forgotten, so that no interrupt leaves it waiting.
        opened.listener(request.take_output(completions if opened.streams else request.completions))
        del self._by_request_id[request.request_id]
        num_output_tokens = sum(completion.num_tokens for completion in request.completions)
        self._stats.observe_request(request.metrics, len(request.prompt_token_ids), num_output_tokens)
