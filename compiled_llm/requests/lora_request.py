"""How a request names its adapter."""

import os
from dataclasses import KW_ONLY, dataclass

from compiled_llm.requests.inputs import RequestError, is_integer


@dataclass(frozen=True)
class LoRARequest:
    """The engine tells adapters apart by their files. The name and the id are the caller's own labels."""

    lora_name: str
    lora_int_id: int
    # A folder that PEFT saved, or its name on the Hub.
    lora_path: str | os.PathLike[str] = ""
    base_model_name: str | None = None
    _: KW_ONLY
    # Reads the files again even if they look unchanged.
    load_inplace: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.lora_name, str):
            raise RequestError(f"lora_name must be a string; got {self.lora_name!r:.80}")
        if not is_integer(self.lora_int_id) or self.lora_int_id < 1:
            raise RequestError(f"lora_int_id must be a positive integer; got {self.lora_int_id!r:.80}")
        if not isinstance(self.lora_path, str | os.PathLike) or not self.lora_path:
            raise RequestError(f"lora_path must name an adapter's folder; got {self.lora_path!r:.80}")

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return os.fspath(self.lora_path)
