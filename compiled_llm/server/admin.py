"""What an operator can do to a running engine. Each action is the body of its route."""

import asyncio
from typing import Any, Literal

from pydantic import ConfigDict, Field

from compiled_llm.chat.conversation import Json
from compiled_llm.requests.lora_request import LoRARequest
from compiled_llm.server.bodies import Object
from compiled_llm.server.errors import ApiError
from compiled_llm.server.frontend import Frontend


class Action(Object):
    # Values may come from a query, as text.
    model_config = ConfigDict(strict=False)

    async def run(self, frontend: Frontend, again: bool) -> Json:
        """`again` says that it may have been done already. A ValueError is the operator's mistake."""
        raise NotImplementedError

    def subject(self) -> tuple[Any, ...] | None:
        """What it changes for good, if anything. A new replica repeats the last action on each subject."""
        return None

    def merge(self, answers: list[Json]) -> Json:
        """One answer from those of several replicas."""
        return answers[0]


class Sleep(Action):
    """Give back the engine's memory"""

    level: int = 1
    mode: Literal["wait", "abort"] = "wait"

    async def run(self, frontend: Frontend, again: bool) -> Json:
        await frontend.llm.sleep(self.level, self.mode)
        return {}

    def subject(self) -> tuple[Any, ...]:
        return ("sleep",)


class WakeUp(Action):
    """Take the memory again"""

    tags: list[Literal["weights", "kv_cache"]] = Field(["weights", "kv_cache"], max_length=2)

    async def run(self, frontend: Frontend, again: bool) -> Json:
        await frontend.llm.wake_up(self.tags)
        return {}

    def subject(self) -> tuple[Any, ...]:
        return ("wake", *sorted(self.tags))


class IsSleeping(Action):
    async def run(self, frontend: Frontend, again: bool) -> Json:
        return {"is_sleeping": await frontend.llm.is_sleeping()}

    def merge(self, answers: list[Json]) -> Json:
        return {"is_sleeping": any(answer["is_sleeping"] for answer in answers)}


class ReloadWeights(Action):
    """Read the weights from a checkpoint"""

    path: str | None = Field(None, min_length=1, max_length=4096)
    mode: Literal["wait", "abort"] = "wait"

    async def run(self, frontend: Frontend, again: bool) -> Json:
        await frontend.llm.reload_weights(self.path, mode=self.mode)
        return {}

    def subject(self) -> tuple[Any, ...]:
        return ("weights",)


class ResetPrefixCache(Action):
    """Forget every cached prefix"""

    async def run(self, frontend: Frontend, again: bool) -> Json:
        await frontend.llm.reset_prefix_cache()
        return {}


class _OnAdapter(Action):
    ignored = ("lora_int_id",)
    lora_name: str = Field(min_length=1, max_length=256)

    def subject(self) -> tuple[Any, ...]:
        return ("adapter", self.lora_name)


class LoadAdapter(_OnAdapter):
    """Serve an adapter under a name"""

    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False

    async def run(self, frontend: Frontend, again: bool) -> Json:
        name = self.lora_name
        if name in frontend.model_names or (name in frontend.adapters and not (self.load_inplace or again)):
            raise ValueError(f"the name {name!r} is taken; load_inplace replaces an adapter")
        request = LoRARequest(name, 1, self.lora_path, load_inplace=True)
        held = await asyncio.to_thread(frontend.llm.adapters.hold, request)
        frontend.adapters = frontend.adapters | {name: held}
        return {}


class UnloadAdapter(_OnAdapter):
    """Stop serving an adapter, once its open requests have ended"""

    async def run(self, frontend: Frontend, again: bool) -> Json:
        if self.lora_name not in frontend.adapters and not again:
            raise ApiError(404, f"no adapter is called {self.lora_name!r}", "lora_name")
        frontend.adapters = {name: held for name, held in frontend.adapters.items() if name != self.lora_name}
        return {}


class StartProfile(Action):
    """Begin to record the steps"""

    async def run(self, frontend: Frontend, again: bool) -> Json:
        await frontend.llm.start_profile()
        return {}


class StopProfile(Action):
    """Write the recording"""

    async def run(self, frontend: Frontend, again: bool) -> Json:
        return {"traces": [str(await frontend.llm.stop_profile())]}

    def merge(self, answers: list[Json]) -> Json:
        return {"traces": [path for answer in answers for path in answer["traces"]]}


# By the paths that vLLM has for them.
ACTIONS: dict[str, type[Action]] = {
    "/sleep": Sleep,
    "/wake_up": WakeUp,
    "/reload_weights": ReloadWeights,
    "/reset_prefix_cache": ResetPrefixCache,
    "/v1/load_lora_adapter": LoadAdapter,
    "/v1/unload_lora_adapter": UnloadAdapter,
    "/start_profile": StartProfile,
    "/stop_profile": StopProfile,
}
