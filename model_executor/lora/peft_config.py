"""What adapter_config.json says, and whether that is plain LoRA."""

import json
import logging
import math
import os
import re
import sys
from typing import Any

from model_executor.lora.folder import CONFIG_FILE, AdapterError

logger = logging.getLogger(__name__)

# These are read here, or change nothing once the adapter is saved. PEFT gains options with every release,
# so any other that is switched on is refused.
_KNOWN = """
    alpha_pattern auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config exclude_modules
    fan_in_fan_out inference_mode init_lora_weights layers_pattern layers_to_transform lora_alpha lora_dropout
    megatron_core peft_type peft_version qalora_group_size r rank_pattern revision runtime_config
    target_modules task_type use_rslora
"""
# Other ways to initialise, such as PiSSA, also change the base model's weights.
_PLAIN_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}


class PeftConfig:
    def __init__(self, content: bytes) -> None:
        try:
            values = json.loads(content)
        except ValueError as error:
            raise AdapterError(f"{CONFIG_FILE} is not JSON: {error}") from None
        if not isinstance(values, dict):
            raise AdapterError(f"{CONFIG_FILE} must hold a JSON object")
        self._values: dict[str, Any] = values
        known = _KNOWN.split()
        for key, value in values.items():
            if value not in _PLAIN_VALUES[key] if key in _PLAIN_VALUES else value and key not in known:
                raise AdapterError(
                    f"the PEFT option {key:.80}={value!r:.80} is not supported; merge the adapter into the "
                    "model with merge_and_unload()"
                )

    def rank(self, module: str) -> float:
        return self._number(module, "r", "rank_pattern")

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        divisor = math.sqrt(rank) if self._values.get("use_rslora") else rank
        return self._number(module, "lora_alpha", "alpha_pattern") / divisor

    def surely_targets(self, module: str) -> bool:
        """False also where the choice of modules is more than a list of names."""
        targets = self._values.get("target_modules")
        narrowed = self._values.get("layers_to_transform") is not None or self._values.get("exclude_modules")
        if narrowed or not isinstance(targets, list):
            return False
        return any(f".{module}".endswith(f".{target}") for target in targets)

    def warn_of_another_base(self, model: str) -> None:
        """Copies, fine-tunes and quantized forms of a model go by any name, so a name proves nothing."""
        base = self._values.get("base_model_name_or_path")
        if not isinstance(base, str) or not base or os.path.realpath(base) == os.path.realpath(model):
            return
        theirs, ours = (os.path.basename(name.rstrip("/")).lower() for name in (base, model))
        if os.path.isdir(base) or theirs != ours:  # the folders of two training runs often have one name
            logger.warning("An adapter for %.200r is used on %r, which its tensors fit.", base, model)

    def _number(self, module: str, key: str, by_module: str) -> float:
        patterns = self._values.get(by_module) or {}
        if not isinstance(patterns, dict):
            raise AdapterError(f"{by_module} in {CONFIG_FILE} must be an object")
        try:
            matches = (x for pattern, x in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
            value = next(matches, self._values.get(key, 8))
        except re.error as error:
            raise AdapterError(f"{by_module} in {CONFIG_FILE} has a bad pattern: {error}") from None
        if type(value) not in (int, float) or not abs(value) <= sys.float_info.max:
            raise AdapterError(f"{key} in {CONFIG_FILE} must be a number; got {value!r:.80}")
        return value
