"""The attention backends and what each can do. Imports no torch."""

import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from compilation.errors import ConfigError, suggest

LOOKING_AHEAD = "tokens that look ahead"
ATTENTION_FEATURES = ("ALiBi", "a latent cache", "a value size of its own", "chunks", "sinks", LOOKING_AHEAD)


@dataclass(frozen=True)
class AttentionNeeds:
    """What a backend would have to handle."""

    device: str
    # CUDA compute capability; None on other devices.
    capability: tuple[int, int] | None
    dtype: str
    head_dim: int
    # None where the user left it to the backend.
    block_size: int | None
    # Whether TRITON_INTERPRET=1 lets GPU code run on CPU tensors.
    interpreted: bool
    # "auto" is the type of the activations, or on CPU a 16-bit one.
    kv_cache_dtype: str = "auto"
    # Those of ATTENTION_FEATURES that the model has.
    features: tuple[str, ...] = ()


@dataclass(frozen=True)
class AttentionBackend:
    name: str
    # Importing it registers the `paged_attention` kernel under `name`. None for the reference.
    module: str | None
    # A block is [kv heads, tokens, head size] if true, else [tokens, kv heads, head size].
    heads_first: bool = False
    block_multiple: int = 1
    default_block_size: int = 16
    # Which steps a full graph can hold: any, those that only decode, or none.
    graph_support: Literal["all", "decode", "none"] = "none"
    devices: tuple[str, ...] = ("cpu", "cuda")
    # Whether it also runs on CPU under TRITON_INTERPRET=1, for tests.
    interpretable: bool = False
    # The package that it needs, and how to get that.
    package: str | None = None
    install_hint: str = ""
    # Returns the reason if the backend cannot run this model on this hardware.
    check: Callable[[AttentionNeeds], str | None] | None = None
    # Whether it reads int8 codes that their scale follows, as `compilation.ops.quantized` lays them out.
    reads_int8_cache: bool = False
    reads_fp8_cache: bool = False
    # Whether it reads the exponents of `compilation.ops.cache`. If not, the default cache on CPU is fp32.
    reads_exponents: bool = False
    # Whether it never reads a block that lies behind a window. If not, windows keep all their blocks.
    skips_hidden_blocks: bool = False
    # Those of ATTENTION_FEATURES that its kernel takes.
    features: tuple[str, ...] = ()

    def obstacle(self, needs: AttentionNeeds) -> str | None:
        """Why the backend cannot be used, or None if it can."""
        if needs.device not in self.devices and not (self.interpretable and needs.interpreted):
            return f"it runs on {' and '.join(self.devices)}, and the device is {needs.device}"
        if self.package and not is_installed(self.package):
            return f"the {self.package} package is not installed ({self.install_hint})"
        if needs.block_size and needs.block_size % self.block_multiple:
            return (
                f"it needs a block_size that is a multiple of {self.block_multiple}, not {needs.block_size} "
                f"(leave block_size unset to get {self.default_block_size})"
            )
        if needs.kv_cache_dtype == "int8" and not self.reads_int8_cache:
            return "it cannot read a cache of kv_cache_dtype int8"
        if needs.kv_cache_dtype == "fp8" and not self.reads_fp8_cache:
            return "it cannot read a cache of kv_cache_dtype fp8"
        if lacking := [feature for feature in needs.features if feature not in self.features]:
            return f"this model's attention has {lacking[0]}"
        return self.check(needs) if self.check else None


def is_installed(package: str) -> bool:
    return sys.modules.get(package) is not None or importlib.util.find_spec(package) is not None


def _check_flash_attn(needs: AttentionNeeds) -> str | None:
    if needs.capability and needs.capability < (8, 0):
        return "it needs a GPU of compute capability 8.0 or more, not {}.{}".format(*needs.capability)
    if needs.dtype not in ("float16", "bfloat16"):
        return f"it needs dtype float16 or bfloat16, not {needs.dtype}"
    if needs.kv_cache_dtype not in ("auto", needs.dtype):
        return f"it needs a kv_cache_dtype equal to the dtype {needs.dtype}, not {needs.kv_cache_dtype}"
    if needs.head_dim > 256 or needs.head_dim % 8:
        return f"it needs a head size that is a multiple of 8 and at most 256, not {needs.head_dim}"
    try:
        # A build for another torch version is found, but fails to load.
        flash_attn = importlib.import_module("flash_attn")
    except (ImportError, OSError) as error:
        return f"importing flash_attn failed ({error}); reinstall it for this version of torch"
    if not hasattr(flash_attn, "flash_attn_varlen_func"):
        return "the installed flash_attn package is not version 2"
    return None


_backends: dict[str, AttentionBackend] = {}
_VLLM_NAMES = {"triton_attn": "triton", "cpu_attn": "cpu"}


def register_attention_backend(backend: AttentionBackend) -> None:
    if _backends.setdefault(backend.name.lower(), backend) != backend:
        raise ConfigError(f"there is already another attention backend named {backend.name!r}")


def get_attention_backend(name: str) -> AttentionBackend:
    key = _VLLM_NAMES.get(name.lower(), name.lower())
    if key not in _backends:
        known = ", ".join(_backends)
        raise ConfigError(f"attention_backend must be one of {known}; got {name!r}{suggest(name, _backends)}")
    return _backends[key]


def require_attention_backend(name: str, needs: AttentionNeeds) -> AttentionBackend:
    """The backend of that name, or an error that says why it cannot be used and which can."""
    backend = get_attention_backend(name)
    if obstacle := backend.obstacle(needs):
        usable = ", ".join(other.name for other in _backends.values() if not other.obstacle(needs))
        raise ConfigError(
            f"attention_backend {backend.name} cannot be used: {obstacle}. Usable here: {usable}."
        )
    return backend


register_attention_backend(
    AttentionBackend(
        "reference",
        None,
        reads_int8_cache=True,
        reads_fp8_cache=True,
        reads_exponents=True,
        skips_hidden_blocks=True,
        features=ATTENTION_FEATURES,
    )
)
register_attention_backend(
    AttentionBackend(
        "cpu",
        "model_executor.kernels.cpu",
        heads_first=True,
        graph_support="all",
        skips_hidden_blocks=True,
        devices=("cpu",),
        reads_exponents=True,
        features=ATTENTION_FEATURES,
        reads_int8_cache=True,
        reads_fp8_cache=True,
    )
)
register_attention_backend(
    AttentionBackend(
        "triton",
        "model_executor.kernels.triton",
        graph_support="all",
        skips_hidden_blocks=True,
        devices=("cuda",),
        interpretable=True,
        features=ATTENTION_FEATURES,
        package="triton",
        install_hint="install the version that matches torch",
        reads_int8_cache=True,
        reads_fp8_cache=True,
    )
)
register_attention_backend(
    AttentionBackend(
        "flash_attn",
        "model_executor.attention.flash",
        block_multiple=256,
        default_block_size=256,
        graph_support="decode",
        skips_hidden_blocks=True,
        devices=("cuda",),
        interpretable=True,
        package="flash_attn",
        install_hint="pip install --no-build-isolation 'compiled-llm[flash-attn]'",
        check=_check_flash_attn,
        features=("ALiBi",),
    )
)
