"""What to compile, which passes to run, and which graphs to capture.

A field that is None is filled in when the engine's config is resolved.
"""

import contextlib
import enum
import pkgutil
from typing import Any, Literal

from compilation.errors import ConfigError
from compilation.option_types import Mismatch, expand_home, to_items, to_mapping
from compilation.options import code_shaping_values as code_shaping_values
from compilation.options import config, option, runtime_option

ATTENTION_OP = "compiled_llm::paged_attention"
# They read the step's sequences as attention does, and so split the graph wherever it does.
_OTHER_MIXING_OPS = ("compiled_llm::conv", "compiled_llm::scan", "compiled_llm::encoder_attention")
CUSTOM_OPS = ("rms_norm", "silu_and_mul", "gelu_and_mul", "rotary_embedding")


class CompilationMode(enum.IntEnum):
    NONE = 0
    STOCK_TORCH_COMPILE = 1
    DYNAMO_TRACE_ONCE = 2
    VLLM_COMPILE = 3


class CUDAGraphMode(enum.Enum):
    NONE = "NONE"
    PIECEWISE = "PIECEWISE"
    FULL = "FULL"
    FULL_DECODE_ONLY = "FULL_DECODE_ONLY"
    FULL_AND_PIECEWISE = "FULL_AND_PIECEWISE"

    @property
    def decode_mode(self) -> "CUDAGraphMode":
        """What a step that only decodes runs as: NONE, PIECEWISE or FULL."""
        return self if self in (CUDAGraphMode.NONE, CUDAGraphMode.PIECEWISE) else CUDAGraphMode.FULL

    @property
    def mixed_mode(self) -> "CUDAGraphMode":
        """What a step with prefill in it runs as: NONE, PIECEWISE or FULL."""
        if self is CUDAGraphMode.FULL_DECODE_ONLY:
            return CUDAGraphMode.NONE
        return CUDAGraphMode.PIECEWISE if self is CUDAGraphMode.FULL_AND_PIECEWISE else self


@config
class PassConfig:
    """The graph passes of mode 3. A fusion that is left unset is on from -O2."""

    eliminate_noops: bool = option(True, "Remove reshapes and slices that change nothing.")
    fuse_add_rms_norm: bool | None = option(None, "Fuse the residual add into RMSNorm.")
    fuse_silu_mul: bool | None = option(None, "Fuse SiLU gating into one op.")
    fuse_gelu_mul: bool | None = option(None, "Fuse GELU gating into one op.")
    fuse_rope_kvcache: bool | None = option(None, "Fuse RoPE with the cache write.")
    fuse_qk_norm_rope_kvcache: bool | None = option(
        None,
        "Fuse the query and key norms with RoPE and the cache write.",
        aliases=("enable_qk_norm_rope_fusion",),
    )
    fuse_rms_norm: bool | None = option(
        None, "On CPU, make one op of any other RMSNorm that feeds matmuls, so that they can apply it."
    )
    fuse_lora_matmul: bool | None = option(
        None, "On CPU, add each row's LoRA adapter in the matmul that it adapts."
    )
    fuse_activation_matmul: bool | None = option(None, "Apply an ungated activation in the matmul before it.")
    fuse_residual_matmul: bool | None = option(None, "Add the residual in the matmul before it.")
    fuse_norm_matmul: bool | None = option(None, "Apply RMSNorm or LayerNorm in the matmul after it.")
    fuse_norm_quant: bool | None = option(
        None, "On CPU, apply the norm and round to int8 in the quantized matmul after them."
    )
    fuse_act_quant: bool | None = option(
        None, "On CPU, round other activations to int8 in the quantized matmul after them."
    )
    fuse_embedding: bool | None = option(
        None, "On CPU, look up and widen the rows of an embedding in one op, if only our kernels read them."
    )
    fuse_last_layer_norm: bool | None = option(
        None, "On CPU, make one op of a LayerNorm that ends the model and follows a matmul."
    )
    drop_unsampled_rows: bool | None = option(
        None, "On CPU, skip the matmuls after the last attention for rows that are not read."
    )
    tune_kernels: bool | None = option(
        None, "Time the kernels' variants and tiles on this machine, and keep the best. On at -O3."
    )


def _our_op_names(names: Any) -> list[Any]:
    ours = []
    for name in to_items(names):
        if str(name).startswith("vllm::unified_attention"):
            name = ATTENTION_OP
        elif name == "vllm::unified_kv_cache_update":
            name = "compiled_llm::write_kv_cache"
        if name not in ours:
            ours.append(name)
    return ours


def _import_paths(passes: Any) -> list[Any]:
    """A config is plain data, so a class is kept as the path that finds it again."""
    return [item if isinstance(item, str) else _import_path(item) for item in to_items(passes)]


def _import_path(cls: Any) -> str:
    if not isinstance(cls, type):
        raise Mismatch("give a pass as its class or import path; an instance's state is in no cache key")
    path = f"{cls.__module__}:{cls.__qualname__}"
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        if pkgutil.resolve_name(path) is cls:
            return path
    raise Mismatch(f"define {cls.__name__} at the top level of a module or script")


def _dotted_names(options: Any) -> dict[str, Any]:
    """Inductor wants "cpp.threads" as one name, which a dotted flag or YAML turns into nested keys."""
    flat = {}
    for name, value in to_mapping(options).items():
        if name in ("cpp", "triton", "cuda", "trace", "aot_inductor") and isinstance(value, dict):
            flat.update({f"{name}.{key}": item for key, item in value.items()})
        else:
            flat[name] = value
    return flat


@config
class CompilationConfig:
    """Compilation and graph capture. A size is a number of tokens in a step."""

    mode: CompilationMode | None = option(
        None,
        "0 runs eagerly, 1 is plain torch.compile, 2 traces once and drops the guards, 3 adds the passes, "
        "splitting and the compile cache. Default: 0 at -O0, else 3.",
    )
    backend: str = option(
        "inductor",
        "In mode 3, inductor or eager. In modes 1 and 2, any torch.compile backend or its import path.",
        normalize=lambda name: name or "inductor",
    )
    custom_ops: list[str] = option(
        [],
        f"Layers that call their kernel instead of plain PyTorch: all or none, then +name or -name, of "
        f"{', '.join(CUSTOM_OPS)}. Default: none under Inductor or with the reference kernels, else all.",
    )
    splitting_ops: list[str] | None = option(
        None,
        "Ops, as namespace::name, at which mode 3 splits the graph; [] keeps it whole. vLLM's names for "
        f"attention and the cache write work too. Attention includes conv, scan and encoder_attention. "
        f"Default: {ATTENTION_OP}.",
        normalize=_our_op_names,
    )
    compile_sizes: list[int | Literal["cudagraph_capture_sizes"]] | None = option(
        None,
        "Sizes that Inductor also compiles with static shapes. Default: none; at -O3 the buckets among "
        "1, 2, 4, 8.",
        minimum=1,
    )
    compile_ranges_endpoints: list[int] | None = option(
        None,
        "Upper ends of size ranges that Inductor compiles separately: [8, 64] gives 1-8, 9-64 and 65 to "
        "max_num_batched_tokens. Default: one range.",
        minimum=1,
    )
    inductor_compile_config: dict[str, Any] = option(
        {}, "Inductor options, by name. With any, Inductor compiles every piece.", normalize=_dotted_names
    )
    inductor_passes: dict[str, str] = option(
        {}, "Import paths of passes, by the name of the Inductor hook that runs them."
    )
    pass_config: PassConfig = option(PassConfig(), "Which built-in passes run.")
    custom_passes: list[str] = option(
        [],
        "More passes over the whole graph, run after our fusions and before those into matmuls: import "
        "paths (module:Name or module.Name), or in Python the classes themselves.",
        normalize=_import_paths,
    )
    debug_dump_path: str | None = runtime_option(
        None,
        "Folder for dumps of graphs and generated code. COMPILED_LLM_DEBUG_DUMP_PATH overrides it.",
        normalize=expand_home,
    )
    cudagraph_mode: CUDAGraphMode | None = runtime_option(
        None,
        "Which steps replay captured graphs (launch lists on CPU). Default: NONE at -O0, PIECEWISE at -O1, "
        "else FULL_AND_PIECEWISE.",
    )
    cudagraph_capture_sizes: list[int] | None = runtime_option(
        None,
        "The buckets; a step is padded to the next one. The default ones cover every decode batch.",
        minimum=1,
    )
    max_cudagraph_capture_size: int | None = runtime_option(
        None, "The largest bucket. Default: by device and max_num_seqs.", minimum=0
    )
    cudagraph_num_of_warmups: int | None = runtime_option(
        None, "Ungraphed runs before each capture. Default: 1 on CUDA, 0 on CPU.", minimum=0
    )
    cudagraph_check_addresses: bool = runtime_option(
        False, "At each replay, check that the inputs are where they were at capture."
    )
    cache_dir: str | None = runtime_option(
        None,
        "Folder of the compile cache. Default: COMPILED_LLM_CACHE_ROOT, else compiled-llm in the user's "
        "cache directory.",
        normalize=expand_home,
    )
    enable_cache: bool = runtime_option(
        True, "Store and reuse compiled code. COMPILED_LLM_DISABLE_COMPILE_CACHE=1 turns it off."
    )
    cache_max_bytes: int = runtime_option(20 << 30, "Size limit of the compile cache.", minimum=1)

    def __post_init__(self) -> None:
        self._check_custom_ops()
        no_buckets = self.cudagraph_capture_sizes == [] or self.max_cudagraph_capture_size == 0
        if no_buckets and self.cudagraph_mode is not CUDAGraphMode.NONE:
            raise ConfigError(
                "cudagraph_capture_sizes needs at least one size, and max_cudagraph_capture_size must be at "
                "least 1; to run without graphs, set cudagraph_mode to NONE"
            )
        for name in self.splitting_ops or ():
            if name.startswith("vllm::"):
                raise ConfigError(
                    f"splitting_ops: vLLM's {name} has no counterpart; attention is {ATTENTION_OP}"
                )
            if name.count("::") != 1:
                raise ConfigError(f"splitting_ops takes names such as {ATTENTION_OP}; got {name!r}")
        if self.mode is CompilationMode.VLLM_COMPILE and self.backend not in ("inductor", "eager"):
            raise ConfigError(
                f"backend must be inductor or eager in mode 3; got {self.backend!r}. Modes 1 and 2 take any."
            )

    def _check_custom_ops(self) -> None:
        if {"all", "none"} <= set(self.custom_ops):
            raise ConfigError("custom_ops holds both all and none; keep one")
        for entry in self.custom_ops:
            if entry not in ("all", "none") and not entry.startswith(("+", "-")):
                raise ConfigError(f"custom_ops takes all, none, +name and -name; got {entry!r}")
            if entry.startswith("+") and f"-{entry[1:]}" in self.custom_ops:
                raise ConfigError(f"custom_ops both enables and disables {entry[1:]}; keep one")

    def enabled_custom_ops(self) -> frozenset[str]:
        entries = self.custom_ops
        return frozenset(
            name
            for name in CUSTOM_OPS
            if f"+{name}" in entries or ("all" in entries and f"-{name}" not in entries)
        )

    def all_splitting_ops(self) -> list[str]:
        named = self.splitting_ops or []
        return [*named, *_OTHER_MIXING_OPS] if ATTENTION_OP in named else named

    def static_sizes(self) -> list[int]:
        """`compile_sizes` as sorted numbers."""
        sizes: set[int] = set()
        for entry in self.compile_sizes or ():
            sizes.update([entry] if isinstance(entry, int) else self.cudagraph_capture_sizes or ())
        return sorted(sizes)
