"""Has the runner check each adapter once, and keep it for as long as a request may need it."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from compiled_llm.config.engine import EngineConfig
from compiled_llm.requests.inputs import RequestError
from compiled_llm.requests.lora_request import LoRARequest
from model_executor.checkpoint import Checkpoint
from model_executor.control import CheckAdapter
from model_executor.lora.folder import AdapterFiles, find_folder, stamp
from model_executor.step import Adapter

# Beyond max_loras, so many adapters that no request uses stay in host memory.
_SPARE = 8


@dataclass(eq=False)
class HeldAdapter:
    """The runner keeps the adapter's weights while this object lives."""

    adapter: Adapter
    request: LoRARequest
    stamp: tuple[int, ...] | None
    changes_tower: bool = False


class Adapters:
    """Safe on any thread. `control` is the engine's."""

    def __init__(self, config: EngineConfig, control: Callable[[CheckAdapter], bool]) -> None:
        self._config, self._control = config, control
        self._lock = threading.Lock()
        self._held: weakref.WeakSet[HeldAdapter] = weakref.WeakSet()
        # By path, least recently used first.
        self._recent: OrderedDict[Path, HeldAdapter] = OrderedDict()

    def hold(self, request: LoRARequest | None) -> HeldAdapter | None:
        if request is None:
            return None
        if not isinstance(request, LoRARequest):
            raise RequestError(f"lora_request must be a LoRARequest; got {request!r:.80}")
        if not self._config.lora_config.enable_lora:
            raise RequestError("lora_request needs an engine that was started with enable_lora=True")
        with self._lock:
            key = Path(request.path).absolute()
            known = self._recent.get(key)
            # An adapter outlives its files.
            if known and not request.load_inplace and stamp(known.adapter.path) in (known.stamp, None):
                held = HeldAdapter(known.adapter, request, known.stamp, known.changes_tower)
            else:
                held = self._read(request)
            self._held.add(held)
            self._recent[key] = held
            self._recent.move_to_end(key)
            if len(self._recent) > self._config.lora_config.max_loras + _SPARE:
                self._recent.popitem(last=False)
            return held

    def _read(self, request: LoRARequest) -> HeldAdapter:
        hub = (self._config.load_config.download_dir, self._config.model_config.hf_token)
        try:
            folder = find_folder(Checkpoint(request.path, None, *hub))
            before = stamp(folder)
            adapter = Adapter(folder, AdapterFiles.read(folder).checksum())
            changes_tower = {held.adapter: held.changes_tower for held in self._held}
            if adapter not in changes_tower:
                changes_tower[adapter] = self._control(CheckAdapter(adapter, list(changes_tower)))
        except ValueError as error:
            raise RequestError(f"the adapter {request.name!r:.200} is refused: {error}") from error
        return HeldAdapter(adapter, request, before, changes_tower[adapter])
