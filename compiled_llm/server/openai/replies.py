"""Writes the engine's outputs as the choices of a completion or a chat completion."""

import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

from compiled_llm.chat.conversation import Event, Json
from compiled_llm.engine.request import Request
from compiled_llm.requests.outputs import CompletionOutput, Logprob, RequestOutput
from compiled_llm.server import limits
from compiled_llm.server.errors import ApiError
from compiled_llm.server.large_json import SMALL, paced
from compiled_llm.server.openai.offsets import TextOffsets
from compiled_llm.server.openai.protocol import ChatBody, ChoicesBody, CompletionBody
from compiled_llm.server.reply import Reply, StartedChat, new_call_id, require_no_error

# JSON has no infinity.
_LOWEST_LOGPROB = -9999.0
# About how many JSON values a choice has besides its tokens, and a log-probability has.
_VALUES_PER_ENTRY = 4


class ChoicesReply(Reply):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: ChoicesBody, model: str, requests: list[Request], echoes: bool = False) -> None:
        super().__init__(model, requests, body.stream)
        self._body = body
        self._tokenizer = tokenizer = requests[0].tokenizer
        self._name = (
            _id_as_name if tokenizer is None or body.return_tokens_as_token_ids else tokenizer.token_text
        )
        kind = self.chunk_object if body.stream else self.whole_object
        self._head = {"id": self.id, "object": kind, "created": int(time.time()), "model": model}
        self._begun: set[int] = set()
        # By prompt index. A prompt's choices share one list.
        self._prompt_logprobs: dict[int, list[dict[int, Json] | None]] = {}

        sequence = requests[0].completions[0].sequence
        self._entries_per_token = 1 + (sequence.rules.sampling.num_logprobs or 0)
        self._entries_per_prompt_token = int(echoes or body.return_token_ids)
        if sequence.num_prompt_logprobs is not None:
            self._entries_per_prompt_token = 1 + sequence.num_prompt_logprobs
        count = self.num_prompt_tokens * self._entries_per_prompt_token * body.n
        if count > limits.MAX_PROMPT_ENTRIES:
            raise ApiError(
                400,
                f"the reply would hold {count} tokens and log-probabilities of its prompts, and the limit is "
                f"{limits.MAX_PROMPT_ENTRIES}; lower n or the number of log-probabilities, or send less",
                "n" if body.n > 1 else "prompt_logprobs" if body.prompt_logprobs else "logprobs",
            )

    def is_large(self, outputs: list[RequestOutput]) -> bool:
        entries = 0
        for output in outputs:
            for new in output.outputs:
                entries += 1 + len(new.token_ids) * self._entries_per_token
                if self._entries_per_prompt_token and self._index(output, new) not in self._begun:
                    entries += len(output.prompt_token_ids) * self._entries_per_prompt_token
        return entries * _VALUES_PER_ENTRY > SMALL

    def whole(self, outputs: list[RequestOutput]) -> Json:
        choices = paced(choice for output in outputs for choice in self._choices(output))
        return self._message(sorted(choices, key=lambda choice: choice["index"]), with_usage=True)

    def chunks(self, output: RequestOutput) -> Iterator[Json]:
        for choice in self._choices(output):
            yield self._message([choice], self._body.stream_options.continuous_usage_stats)

    def last_chunks(self) -> list[Json]:
        return [self._message([], with_usage=True)] if self._body.stream_options.include_usage else []

    @abstractmethod
    def _describe(self, index: int, output: RequestOutput, new: CompletionOutput, is_first: bool) -> Json:
        """The fields of a choice that depend on the route."""

    def _kept(self, new: CompletionOutput) -> CompletionOutput:
        return new

    def _index(self, output: RequestOutput, new: CompletionOutput) -> int:
        return output.prompt_index * self._body.n + new.index

    def _choices(self, output: RequestOutput) -> Iterator[Json]:
        for new in output.outputs:
            require_no_error(new)
            new, index = self._kept(new), self._index(output, new)
            is_first = index not in self._begun
            self._begun.add(index)
            self._count(output, new)
            choice: Json = {
                "index": index,
                "finish_reason": new.finish_reason,
                "stop_reason": new.stop_reason,
            }
            choice |= self._describe(index, output, new, is_first)
            if self._body.return_token_ids:
                choice["token_ids"] = new.token_ids
                if is_first:
                    choice["prompt_token_ids"] = output.prompt_token_ids
            if is_first and self._body.prompt_logprobs is not None:
                if output.prompt_index not in self._prompt_logprobs:
                    tables = paced(output.prompt_logprobs or ())
                    self._prompt_logprobs[output.prompt_index] = list(map(_ranked, tables))
                choice["prompt_logprobs"] = self._prompt_logprobs[output.prompt_index]
            yield choice

    def _message(self, choices: list[Json], with_usage: bool) -> Json:
        message: Json = self._head | {"choices": choices}
        if with_usage:
            message["usage"] = {
                "prompt_tokens": self.num_prompt_tokens,
                "completion_tokens": self.num_output_tokens,
                "total_tokens": self.num_prompt_tokens + self.num_output_tokens,
                "prompt_tokens_details": {"cached_tokens": self.num_cached_tokens},
            }
            if count := min(self.num_thought_tokens, self.num_output_tokens):
                message["usage"]["completion_tokens_details"] = {"reasoning_tokens": count}
        return message


class CompletionReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"
    _body: CompletionBody

    def __init__(self, body: CompletionBody, model: str, requests: list[Request]) -> None:
        super().__init__(body, model, requests, body.echo)
        self._offsets: dict[int, TextOffsets] = {}
        # By prompt index: the text and the logprobs that its choices begin with.
        self._echoes: dict[int, tuple[str, Json]] = {}

    def _kept(self, new: CompletionOutput) -> CompletionOutput:
        # The engine cannot score a prompt without sampling a token.
        if self._body.max_tokens == 0:
            return CompletionOutput(new.index, "", [], None, [], "length", None)
        return new

    def _describe(self, index: int, output: RequestOutput, new: CompletionOutput, is_first: bool) -> Json:
        echo, echoed = self._echo(output) if self._body.echo and is_first else ("", {})
        if self._body.logprobs is None:
            return {"text": echo + new.text, "logprobs": None}
        if self._tokenizer is None:
            offsets = [0] * len(new.token_ids)
        else:
            if is_first:
                self._offsets[index] = TextOffsets(
                    self._tokenizer, self._body.skip_special_tokens is not False
                )
                self._offsets[index].of_prompt([], echo)  # Moves past the echo.
            offsets = self._offsets[index].of_output(new.token_ids)
        logprobs = self._logprobs(new.token_ids, new.logprobs or (), offsets)
        logprobs |= {name: column + logprobs[name] for name, column in echoed.items()}
        return {"text": echo + new.text, "logprobs": logprobs}

    def _echo(self, output: RequestOutput) -> tuple[str, Json]:
        if output.prompt_index not in self._echoes:
            assert self._tokenizer is not None
            token_ids, logprobs = output.prompt_token_ids, {}
            text = output.prompt or self._tokenizer.decode(token_ids)
            if self._body.logprobs is not None:
                offsets = TextOffsets(self._tokenizer, False).of_prompt(token_ids, text)
                logprobs = self._logprobs(token_ids, output.prompt_logprobs or (), offsets)
            self._echoes[output.prompt_index] = text, logprobs
        return self._echoes[output.prompt_index]

    def _logprobs(
        self, token_ids: list[int], tables: Sequence[dict[int, Logprob] | None], offsets: list[int]
    ) -> Json:
        tokens, own, top = [], [], []
        for token_id, table in paced(zip(token_ids, tables, strict=True)):
            tokens.append(self._name(token_id))
            own.append(_finite(table[token_id]) if table else None)
            top.append(_by_text(table, self._name) if table else None)
        return {"tokens": tokens, "token_logprobs": own, "top_logprobs": top, "text_offset": offsets}


class ChatReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    _body: ChatBody

    def __init__(self, body: ChatBody, chat: StartedChat) -> None:
        super().__init__(body, chat.model, [chat.request])
        # Both by the index of the choice. A parser first reads any continued message, so not on the loop.
        self._parsers = [chat.new_parser() for _ in range(body.n)]
        self._num_calls: dict[int, int] = defaultdict(int)

    def _describe(self, index: int, output: RequestOutput, new: CompletionOutput, is_first: bool) -> Json:
        parser = self._parsers[index]
        message = self._delta(index, parser.feed(new.text, is_last=new.finished()))
        if is_first:
            message = {"role": "assistant", "content": None if "tool_calls" in message else ""} | message
        fields: Json = {"delta" if self.streams else "message": message, "logprobs": None}
        if new.logprobs is not None:
            fields["logprobs"] = {"content": list(map(self._scored, paced(new.token_ids), new.logprobs))}
        if parser.has_whole_calls and new.finish_reason == "stop":
            fields["finish_reason"] = "tool_calls"
        return fields

    def _delta(self, index: int, events: list[Event]) -> Json:
        delta: Json = {}
        for kind, text in events:
            if kind == "text":
                delta["content"] = delta.get("content", "") + text
            elif kind == "thought" and self._body.include_reasoning:
                # Clients know it by one name or the other.
                delta["reasoning"] = delta["reasoning_content"] = delta.get("reasoning", "") + text
            elif kind == "call":
                call = {"id": new_call_id(), "type": "function", "function": {"name": text, "arguments": ""}}
                position = {"index": self._num_calls[index]} if self.streams else {}
                delta.setdefault("tool_calls", []).append(position | call)
                self._num_calls[index] += 1
            elif kind == "arguments":
                continued = {"index": self._num_calls[index] - 1, "function": {"arguments": ""}}
                delta.setdefault("tool_calls", [continued])[-1]["function"]["arguments"] += text
        return delta

    def _scored(self, token_id: int, table: dict[int, Logprob]) -> Json:
        best = sorted(table, key=lambda each: table[each].rank)[: self._body.top_logprobs]
        top = [self._token(each, table[each]) for each in best]
        return self._token(token_id, table[token_id]) | {"top_logprobs": top}

    def _token(self, token_id: int, entry: Logprob) -> Json:
        assert self._tokenizer is not None
        data = list(self._tokenizer.token_bytes(token_id))
        return {"token": self._name(token_id), "logprob": _finite(entry), "bytes": data}


def _by_text(table: dict[int, Logprob], name: Callable[[int], str]) -> dict[str, float]:
    """Of tokens that read alike, as parts of characters do, the likeliest stands for all."""
    scores: dict[str, float] = {}
    for token_id, entry in sorted(table.items(), key=lambda item: item[1].rank):
        scores.setdefault(name(token_id), _finite(entry))
    return scores


def _ranked(table: dict[int, Logprob] | None) -> dict[int, Json] | None:
    if table is None:
        return None
    return {
        token_id: {"logprob": _finite(entry), "rank": entry.rank, "decoded_token": entry.decoded_token}
        for token_id, entry in table.items()
    }


def _id_as_name(token_id: int) -> str:
    return f"token_id:{token_id}"


def _finite(entry: Logprob) -> float:
    return max(_LOWEST_LOGPROB, entry.logprob)
