"""Writes a reply as content blocks, and as the events that build them."""

import json
from collections.abc import Iterator

from compiled_llm.chat.conversation import Event, Json, read_arguments
from compiled_llm.server.dialects import ANTHROPIC
from compiled_llm.server.reply import BlockReply, StartedChat, new_call_id


class MessagesReply(BlockReply):
    id_prefix, dialect = "msg_", ANTHROPIC

    def __init__(self, chat: StartedChat, streams: bool) -> None:
        super().__init__(chat, streams)
        self._content: list[Json] = []
        # The open block, as it was when it started.
        self._block: Json = {}

    def last_chunks(self) -> list[Json]:
        return [
            {"type": "message_delta", "delta": self._ending(), "usage": self._usage()},
            {"type": "message_stop"},
        ]

    def _opening(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._final() | dict.fromkeys(self._ending())}

    def _begin_block(self, first: Event) -> Iterator[Json]:
        if first.kind == "call":
            self._block = {"type": "tool_use", "id": new_call_id("toolu_"), "name": first.text, "input": {}}
        elif first.kind == "text":
            self._block = {"type": "text", "text": ""}
        else:
            self._block = {"type": "thinking", "thinking": "", "signature": ""}
        yield {"type": "content_block_start", "index": len(self._content), "content_block": self._block}

    def _extend_block(self, first: Event, piece: str) -> Iterator[Json]:
        if first.kind == "call":
            # The input is held back, but clients and proxies give up on a stream that stays silent.
            yield self._delta("input_json", "", "partial_json")
        else:
            yield self._delta(self._block["type"], piece)

    def _end_block(self, first: Event, text: str, is_whole: bool) -> Iterator[Json]:
        fields: Json
        if first.kind == "call":
            # They come whole, since clients raise on JSON that a model has misspelt.
            fields = {"input": read_arguments(text)}
            yield self._delta("input_json", json.dumps(fields["input"], ensure_ascii=False), "partial_json")
        else:
            fields = {self._block["type"]: text}
        if first.kind == "thought":
            # It is never checked, but some clients drop thoughts that have none.
            fields["signature"] = self.id
            yield self._delta("signature", self.id)
        yield {"type": "content_block_stop", "index": len(self._content)}
        self._content.append(self._block | fields)

    def _final(self) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return {**head, "content": self._content[:], **self._ending(), "usage": self._usage()}

    def _ending(self) -> Json:
        if self._finish_reason == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if self._parser.has_whole_calls:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if isinstance(self._stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self._stop_reason}
        return {"stop_reason": "end_turn", "stop_sequence": None}

    def _usage(self) -> Json:
        """This API counts cached tokens apart from the other input."""
        return {
            "input_tokens": self.num_prompt_tokens - self.num_cached_tokens,
            "cache_read_input_tokens": self.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.num_output_tokens,
        }

    def _delta(self, kind: str, text: str, key: str | None = None) -> Json:
        delta = {"type": f"{kind}_delta", key or kind: text}
        return {"type": "content_block_delta", "index": len(self._content), "delta": delta}
