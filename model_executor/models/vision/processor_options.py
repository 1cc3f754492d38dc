"""What `mm_processor_kwargs` may hold."""

from collections.abc import Mapping
from typing import Any

from compilation.errors import ConfigError, suggest
from model_executor.models.vision.spec import Family

_MOST_PIXELS = 1 << 24
# What can be set: a switch, a number up to a bound, or an object. A client may set these too, and any other
# would not suit the tower, or would let a small image take any amount of memory.
_PROCESSOR_OPTIONS: dict[Family, dict[str, Any]] = {
    "idefics3": {"size": {"longest_edge": 4096}, "do_image_splitting": bool},
    "gemma3": {
        "do_pan_and_scan": bool,
        "pan_and_scan_min_crop_size": 4096,
        "pan_and_scan_max_num_crops": 64,
        "pan_and_scan_min_ratio_to_activate": 200.0,
    },
    "llava": {},
    "qwen": {
        "size": {"shortest_edge": _MOST_PIXELS, "longest_edge": _MOST_PIXELS},
        "min_pixels": _MOST_PIXELS,
        "max_pixels": _MOST_PIXELS,
    },
}


def check_processor_options(family: Family, options: Any) -> None:
    _check("mm_processor_kwargs", options, _PROCESSOR_OPTIONS[family])


def _check(name: str, value: Any, allowed: Any) -> None:
    if allowed is bool:
        if type(value) is not bool:
            raise ConfigError(f"{name} must be true or false; got {value!r:.80}")
    elif not isinstance(allowed, dict):
        if type(value) not in (int, type(allowed)) or not 1 <= value <= allowed:
            raise ConfigError(f"{name} must be a number from 1 to {allowed}; got {value!r:.80}")
    elif not isinstance(value, Mapping):
        raise ConfigError(f"{name} must be an object; got {value!r:.80}")
    else:
        for key, item in value.items():
            if key not in allowed:
                raise ConfigError(
                    f"{name} cannot set {key!r:.80} for this model, which takes "
                    f"{', '.join(allowed) or 'nothing there'}{suggest(str(key)[:80], allowed)}"
                )
            _check(f"{name}.{key}", item, allowed[key])
