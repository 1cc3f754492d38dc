"""How many adapters a step can hold, and how large."""

from compilation.options import config, option


@config
class LoRAConfig:
    """LoRA adapters, chosen for each request."""

    enable_lora: bool = option(False, "Let requests name an adapter.", shapes_code=True)
    max_loras: int = option(1, "Most adapters in one step.", shapes_code=True, minimum=1)
    max_lora_rank: int = option(16, "Highest rank of an adapter.", shapes_code=True, minimum=1)
