"""Which model to run, and on what. A field that is None is filled in when the engine's config is resolved."""

from dataclasses import MISSING, dataclass, field
from typing import Any, Literal

from compilation.config import CompilationConfig
from compilation.errors import ConfigError
from compilation.option_types import expand_home
from compilation.options import config, option, runtime_option

DEFAULT_FOLDER_GIB = 16.0
_DTYPE_ALIASES = {
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "float": "float32",
    "fp32": "float32",
}
_MOST_IMAGES = 999


def _dtype_name(dtype: Any) -> str:
    name = str(dtype).strip().lower().removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def _media_limits(limits: Any) -> Any:
    """vLLM also takes an object with a count and sizes, which only serve its measuring of memory."""
    if not isinstance(limits, dict):
        return limits
    return {
        kind: each.get("count", _MOST_IMAGES) if isinstance(each, dict) else each
        for kind, each in limits.items()
    }


def _hosts(names: Any) -> Any:
    names = [names] if isinstance(names, str) else names
    return [str(each).lower().strip("[]") for each in names] if isinstance(names, list | tuple) else names


@config
class PoolerConfig:
    """Replaces what a pooling model's checkpoint says."""

    pooling_type: Literal["CLS", "MEAN", "MAX", "LAST"] | None = option(
        None,
        "Which of a text's hidden states make its vector.",
        aliases=("seq_pooling_type",),
        normalize=lambda name: str(name).upper(),
    )
    use_activation: bool | None = option(
        None, "Normalize embeddings, or apply a classifier's activation.", aliases=("normalize",)
    )
    dimensions: int | None = option(None, "Keep so many of an embedding's first features.", minimum=1)


@config
class ModelConfig:
    """The model and its tokenizer."""

    model: str = runtime_option(
        MISSING,
        "A Hugging Face model name, a local folder, a GGUF file, or NAME:Q4_K_M for one on the hub.",
        normalize=expand_home,
    )
    tokenizer: str | None = runtime_option(
        None, "Name or folder of the tokenizer. Default: the model's.", normalize=expand_home
    )
    revision: str | None = runtime_option(None, "Branch, tag or commit of the model on the hub.")
    tokenizer_revision: str | None = runtime_option(
        None, "Branch, tag or commit of the tokenizer. Default: `revision`, if the tokenizer is the model's."
    )
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = option(
        "auto",
        "Precision. auto follows the checkpoint; half means float16 and float means float32.",
        normalize=_dtype_name,
    )
    weight_dtype: Literal["auto", "float32"] = option(
        "auto",
        "float32 stores a 16-bit checkpoint's weights in fp32, so that update_weights need not round.",
        normalize=_dtype_name,
    )
    quantization: str | None = option(
        None,
        "int8, int4, fp8 or a plugin's format converts weights while loading. A checkpoint's own is found.",
        normalize=lambda name: name.strip().lower() if isinstance(name, str) else name,
    )
    quantization_group_size: int | None = option(
        None, "Inputs that share a scale, a multiple of 32. Default: 128 for int8, 32 for int4.", minimum=32
    )
    quantize_activations: bool | None = option(
        None,
        "Round the inputs of quantized matmuls to int8, or to FP8 beside FP8 weights. "
        "Default: where that is faster. If false, the CPU rounds no inputs to bf16 or int16 either.",
    )
    max_model_len: int | None = option(
        None,
        "Most tokens in a sequence, prompt and output together. Default, also auto or -1: the model's limit.",
        minimum=1,
        normalize=lambda length: None if str(length).lower() in ("auto", "-1") else length,
    )
    seed: int = runtime_option(
        0,
        "Seed for requests that bring none. Without it, generate, chat, serve, run-batch and replicas draw "
        "one and log it.",
        minimum=0,
        maximum=2**63 - 1,
    )
    hf_overrides: dict[str, Any] = runtime_option(
        {}, "Entries that replace those of the model's config.json."
    )
    trust_remote_code: bool = runtime_option(
        False,
        "Run a checkpoint's own Python code, if neither a built-in family nor Transformers has its model. "
        "That code can do anything that you can.",
    )
    hf_token: str | None = runtime_option(
        None,
        "Token for the Hugging Face hub. Default: the one that you are logged in with.",
        secret=True,
        normalize=lambda token: None if token is True else token,
    )
    max_logprobs: int = runtime_option(
        20, "Most log-probabilities a request may ask for per token; -1 for no limit.", minimum=-1
    )
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"] = (
        runtime_option(
            "raw_logprobs",
            "Report values from before (raw) or after (processed) penalties, temperature and truncation.",
        )
    )
    skip_tokenizer_init: bool = runtime_option(False, "Load no tokenizer: prompts and outputs are token ids.")
    generation_config: str = runtime_option(
        "auto",
        "Where default sampling parameters come from: auto for the model's generation_config.json, vllm for "
        "neutral ones, or a folder that holds such a file.",
    )
    override_generation_config: dict[str, Any] = runtime_option(
        {}, 'Default sampling parameters that replace those of generation_config, as {"temperature": 0.5}.'
    )
    model_impl: Literal["auto", "vllm", "transformers"] = runtime_option(
        "auto",
        "vllm runs a built-in family, transformers imports Transformers' own code, and auto takes the "
        "built-in one where that can run the checkpoint.",
    )
    runner: Literal["auto", "generate", "pooling"] = runtime_option(
        "auto", "Whether the model generates, or pools each text into a vector. auto follows the checkpoint."
    )
    convert: Literal["auto", "none", "embed", "classify"] = runtime_option(
        "auto", "embed makes an embedder of any model. classify needs a checkpoint with a classifier's head."
    )
    pooler_config: PoolerConfig | None = runtime_option(
        None, 'Replaces how the checkpoint pools, as {"pooling_type": "MEAN", "use_activation": false}.'
    )
    limit_mm_per_prompt: dict[str, int] = runtime_option(
        {},
        'Most images in a prompt, as {"image": 4}. Default: 999. With 0, no vision tower is loaded.',
        normalize=_media_limits,
    )
    language_model_only: bool = runtime_option(False, "Take no images, and load no vision tower.")
    mm_processor_kwargs: dict[str, Any] = runtime_option(
        {}, 'Settings of the image processor, as {"size": {"longest_edge": 1024}} or {"max_pixels": 262144}.'
    )
    mm_processor_cache_gb: float = runtime_option(
        1.0, "GiB for images that have been decoded and resized. 0 keeps none.", minimum=0
    )
    mm_encoder_cache_gb: float = runtime_option(
        0.25, "GiB on the device for the vision tower's results. 0 keeps none.", minimum=0
    )
    max_image_pixels: int = runtime_option(
        1 << 26, "Most pixels in an image. A larger one is refused before it is decoded.", minimum=1
    )
    allowed_local_media_path: str | None = runtime_option(
        None,
        "The folder whose images a request may name by file: URLs. Default: none.",
        normalize=lambda path: expand_home(path) if path else None,
    )
    allowed_media_domains: list[str] = runtime_option(
        [],
        "Hosts from which a request's images may be fetched; * is any. Default: none.",
        normalize=_hosts,
        several="HOST",
    )
    enable_sleep_mode: bool = runtime_option(False, "For scripts that pass it. Every engine can sleep.")
    enforce_eager: bool = runtime_option(
        False, "Compile nothing and capture no graphs, whatever else is set."
    )

    def __post_init__(self) -> None:
        for kind, count in self.limit_mm_per_prompt.items():
            if kind not in ("image", "video", "audio") or count < 0:
                raise ConfigError(
                    f'limit_mm_per_prompt takes counts, as {{"image": 4}}; got {kind!r}: {count}'
                )
        for host in self.allowed_media_domains:
            if "/" in host or host.count(":") == 1 or ("*" in host and host != "*"):
                raise ConfigError(f"allowed_media_domains takes whole hosts, as example.com; got {host!r}")

    @property
    def most_images(self) -> int:
        return 0 if self.language_model_only else self.limit_mm_per_prompt.get("image", _MOST_IMAGES)


@config
class LoadConfig:
    """Where the weights come from."""

    load_format: Literal["auto", "safetensors", "pt", "gguf", "dummy"] = option(
        "auto",
        "auto reads any checkpoint, and dummy makes random weights. The others refuse another kind of file.",
    )
    download_dir: str | None = option(
        None, "Folder for downloads. Default: the Hugging Face cache.", normalize=expand_home
    )
    store_weights: Literal["auto", "map", "copy", "never"] = option(
        "auto",
        "On CPU, keep packed weights in the compile cache. map shares them between processes, and copy gives "
        "each its own. auto maps them unless that would slow decoding, and stores no tiny model.",
    )


@config
class DeviceConfig:
    """The device that runs the model."""

    device: Literal["auto", "cpu", "cuda"] = option("auto", "auto takes CUDA if there is a GPU.")


@config
class AttentionConfig:
    """The attention kernel."""

    attention_backend: str | None = option(
        None,
        "reference, cpu, triton, flash_attn or a plugin's. Default: reference at -O0, else by device.",
        aliases=("backend",),
    )


@config
class KernelConfig:
    """The kernels of everything but attention."""

    kernel_backend: Literal["reference", "cpu", "triton"] | None = option(
        None, "reference is plain PyTorch. Default: reference at -O0, else the device's own."
    )
    compress_weights: bool | None = option(
        None,
        "On CPU, keep bf16 weights in 12 bits, which changes no result. Default: with AVX2 or AVX-512, "
        "and at -O3 where that is measured to be faster.",
    )
    fuse_decode_matmuls: bool | None = option(
        None,
        "On CUDA, multiply up to 16 tokens in a Triton kernel that also applies the norm, activation and "
        "residual. Default: where that was measured faster than cuBLAS, as -O3 does.",
    )


@config
class CacheConfig:
    """The paged KV cache."""

    block_size: int | None = option(
        None, "Tokens in a block. Default: the attention backend's, 16 or for flash_attn 256.", minimum=1
    )
    kv_cache_dtype: Literal["auto", "float32", "float16", "bfloat16", "int8", "fp8"] = option(
        "auto",
        "Type of keys and values; int8 and fp8 have a scale for each token and head. auto follows dtype.",
        normalize=lambda name: "fp8" if name == "fp8_e4m3" else name,
    )
    enable_prefix_caching: bool = runtime_option(
        True, "Reuse the blocks of a prompt's prefix across requests."
    )
    kv_cache_memory_bytes: int | None = runtime_option(
        None, "Size of the pool in bytes. Default: from free memory.", minimum=1
    )
    num_gpu_blocks_override: int | None = runtime_option(
        None, "Size of the pool in blocks, on any device.", minimum=1
    )
    gpu_memory_utilization: float = runtime_option(
        0.92,
        "Share of the GPU's memory for weights, activations, graphs and pool together.",
        minimum=0,
        maximum=1,
    )
    kv_offloading_size: float | None = runtime_option(
        None,
        "GiB of host memory, for all ranks together, that keep blocks after the pool has evicted them.",
        minimum=0,
        maximum=2**30,
    )
    kv_offloading_dir: str | None = runtime_option(
        None,
        "A folder that keeps blocks across restarts, for all engines of this user that name it.",
        normalize=expand_home,
    )
    kv_offloading_dir_size: float = runtime_option(
        DEFAULT_FOLDER_GIB, "Most GiB of blocks in kv_offloading_dir.", minimum=0, maximum=2**30
    )

    def __post_init__(self) -> None:
        if not self.gpu_memory_utilization:
            raise ConfigError("gpu_memory_utilization must be above 0 and at most 1; got 0")
        if not self.kv_offloading_dir_size:
            raise ConfigError("kv_offloading_dir_size must be above 0; got 0")

    @property
    def offloads(self) -> bool:
        return bool(self.kv_offloading_size or self.kv_offloading_dir)


@config
class KVTransferConfig:
    """How blocks pass between engines."""

    kv_connector: str | None = option(None, "SharedStorageConnector, ZmqConnector or a plugin's.")
    kv_role: Literal["kv_producer", "kv_consumer", "kv_both"] | None = option(
        None, "A producer stores the blocks that it computes, and a consumer loads those that it lacks."
    )
    kv_connector_extra_config: dict[str, Any] = option({}, "The connector's own settings.", secret=True)
    kv_connector_module_path: str | None = option(None, "A module that has the class named by kv_connector.")
    kv_ip: str = option("127.0.0.1", "Where ZmqConnector's producer listens.")
    kv_port: int = option(14579, "Its port, to which each rank adds its number.", minimum=0, maximum=65535)
    kv_buffer_size: float = option(
        1e9, "Bytes of blocks that each rank of ZmqConnector's producer keeps.", minimum=1, maximum=2**60
    )
    kv_buffer_device: Literal["cpu", "cuda"] = option(
        "cpu", "For scripts that pass it. Blocks always pass through host memory."
    )
    kv_load_failure_policy: Literal["recompute"] = option(
        "recompute", "For scripts that pass it. A block that cannot be loaded is always computed."
    )
    engine_id: str | None = option(None, "For a plugin's connector to read.")
    kv_rank: int | None = option(None, "For a plugin's connector to read.", minimum=0)
    kv_parallel_size: int = option(1, "For a plugin's connector to read.", minimum=1)

    def __post_init__(self) -> None:
        if not (self.kv_connector and self.kv_role):
            raise ConfigError(
                "kv_transfer_config needs a kv_connector, and a kv_role: kv_producer, kv_consumer or kv_both"
            )

    @property
    def produces(self) -> bool:
        return self.kv_role != "kv_consumer"

    @property
    def consumes(self) -> bool:
        return self.kv_role != "kv_producer"


@config
class LoRAConfig:
    """LoRA adapters, chosen for each request."""

    enable_lora: bool = option(False, "Let requests name an adapter.")
    max_loras: int = option(1, "Most adapters in one step.", minimum=1)
    max_lora_rank: int = option(16, "Highest rank of an adapter.", minimum=1)


@dataclass(frozen=True)
class ShardConfig:
    """Which part of the model a runner holds: the layers of one stage, and one rank's part of each.

    The ranks of a stage have the same shapes, and so the same code.
    """

    rank: int = field(default=0, metadata={"shapes_code": False})
    size: int = field(default=1, metadata={"shapes_code": True})
    stage: int = field(default=0, metadata={"shapes_code": True})
    # How many layers each stage has. It is empty for a model that is not cut.
    partition: tuple[int, ...] = field(default=(), metadata={"shapes_code": True})

    @property
    def layers(self) -> range:
        """Of a model that is cut."""
        first = sum(self.partition[: self.stage])
        return range(first, first + self.partition[self.stage])

    @property
    def is_last_stage(self) -> bool:
        return self.stage >= len(self.partition) - 1

    def span(self, count: int) -> range:
        """This rank's part of `count` heads or features."""
        each, rest = divmod(count, self.size)
        if rest:
            raise ValueError(f"tensor_parallel_size {self.size} does not divide a layer's size of {count}")
        return range(self.rank * each, (self.rank + 1) * each)

    def kv_span(self, count: int) -> range:
        """As `span`, but ranks that outnumber the heads each keep the one that their queries read."""
        if self.size % count:
            return self.span(count)
        head = self.rank * count // self.size
        return range(head, head + 1)

    def vocabulary_span(self, count: int) -> range:
        """Where the ranks do not divide `count`, the last one's tokens overlap those before them."""
        each = -(-count // self.size)
        start = min(self.rank * each, count - each)
        return range(start, start + each)


@dataclass(frozen=True)
class RunnerConfig:
    """All that the model runner is told, fully resolved."""

    model: ModelConfig = field(metadata={"shapes_code": True})
    load: LoadConfig = field(metadata={"shapes_code": False})
    device: DeviceConfig = field(metadata={"shapes_code": True})
    attention: AttentionConfig = field(metadata={"shapes_code": True})
    kernel: KernelConfig = field(metadata={"shapes_code": True})
    cache: CacheConfig = field(metadata={"shapes_code": True})
    lora: LoRAConfig = field(metadata={"shapes_code": True})
    compilation: CompilationConfig = field(metadata={"shapes_code": True})
    max_num_seqs: int = field(metadata={"shapes_code": False})
    max_num_batched_tokens: int = field(metadata={"shapes_code": True})
    async_scheduling: bool = field(metadata={"shapes_code": False})
    shard: ShardConfig = field(default=ShardConfig(), metadata={"shapes_code": True})
    kv_transfer: KVTransferConfig | None = field(default=None, metadata={"shapes_code": False})

    @property
    def has_tiers(self) -> bool:
        """Under the prefix cache."""
        return self.cache.offloads or self.kv_transfer is not None
