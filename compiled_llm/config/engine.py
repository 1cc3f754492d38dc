"""The engine's own configs, and the tree that holds everyone's."""

from dataclasses import MISSING
from typing import Any, Literal

from compilation.config import CompilationConfig
from compilation.errors import ConfigError
from compilation.option_types import expand_home, to_json
from compilation.options import config, option, runtime_option
from compiled_llm.config.kv_events import KVEventsConfig
from compiled_llm.config.parallel import ParallelConfig
from compiled_llm.config.speculative import SpeculativeConfig
from compiled_llm.requests.thoughts import ReasoningParser
from model_executor.config import (
    AttentionConfig,
    CacheConfig,
    DeviceConfig,
    KernelConfig,
    KVTransferConfig,
    LoadConfig,
    LoRAConfig,
    ModelConfig,
    RunnerConfig,
)

PROFILER_EXAMPLE = '{"profiler": "torch", "torch_profiler_dir": "DIR"}'
# However low max_num_seqs is, drafts may fill a step up to this many rows.
_ROWS_FOR_DRAFTS = 64


@config
class SchedulerConfig:
    """How requests are batched into steps."""

    max_num_seqs: int | None = runtime_option(
        None, "Most sequences in a step. Default: 128 on CPU, 256 or 1024 by GPU.", minimum=1
    )
    max_num_batched_tokens: int | None = option(
        None,
        "Most tokens in a step. Default: 2048 on CPU, up to 16384 by GPU, and fewer in a pipeline.",
        minimum=1,
    )
    enable_chunked_prefill: bool = runtime_option(True, "Spread a long prompt over several steps.")
    scheduling_policy: Literal["fcfs", "priority"] = runtime_option(
        "fcfs", "Serve requests in order of arrival, or lowest priority value first."
    )
    async_scheduling: bool | None = runtime_option(
        None, "Prepare the next step while the device runs this one. Default: on for CUDA, off for CPU."
    )


@config
class ProfilerConfig:
    """Where `start_profile` records to."""

    profiler: Literal["torch"] | None = option(None, "torch allows profiling.")
    torch_profiler_dir: str | None = option(None, "Folder for the traces.", normalize=expand_home)
    profile_from_start: bool = option(
        False, "Record from the end of start-up, without a call of start_profile."
    )

    def __post_init__(self) -> None:
        given = self.profiler or self.torch_profiler_dir or self.profile_from_start
        if given and not (self.profiler and self.torch_profiler_dir):
            raise ConfigError(f"profiler_config needs both keys of {PROFILER_EXAMPLE}")


@config
class ObservabilityConfig:
    """What the engine reports."""

    disable_log_stats: bool = option(False, "Do not log throughput and cache use.")
    fail_on_environ_validation: bool = option(
        False, "Make an unknown COMPILED_LLM_* variable an error instead of a warning."
    )
    profiler_config: ProfilerConfig = option(
        ProfilerConfig(),
        f"{PROFILER_EXAMPLE} lets start_profile and stop_profile write a torch.profiler trace. With "
        '"profile_from_start": true, it covers all steps until the engine closes.',
    )


@config
class StructuredOutputsConfig:
    """How outputs are held to a form."""

    backend: Literal["auto", "guidance"] = option("auto", "Both mean llguidance.")
    reasoning_parser: ReasoningParser | None = option(
        None,
        "Let the model think first, in this format, and hold only its answer to the form. For `serve`, it "
        "is the same as --reasoning-parser.",
        normalize=lambda name: name or None,
    )
    disable_any_whitespace: bool = option(True, "For scripts that pass it. JSON always comes on one line.")
    disable_fallback: bool = option(True, "For scripts that pass it. There is no other backend.")


@config
class EngineConfig:
    """Presets that fill in the options left unset."""

    model_config: ModelConfig = option(MISSING, "The model and its tokenizer.")
    cache_config: CacheConfig = option(CacheConfig(), "The paged KV cache.")
    scheduler_config: SchedulerConfig = option(SchedulerConfig(), "Batching.")
    parallel_config: ParallelConfig = option(ParallelConfig(), "Parallelism.")
    device_config: DeviceConfig = option(DeviceConfig(), "The device.")
    load_config: LoadConfig = runtime_option(LoadConfig(), "Weight loading.")
    attention_config: AttentionConfig = option(AttentionConfig(), "The attention kernel.")
    kernel_config: KernelConfig = option(KernelConfig(), "The other kernels.")
    lora_config: LoRAConfig = option(LoRAConfig(), "Adapters.")
    compilation_config: CompilationConfig = option(
        CompilationConfig(),
        "A JSON object, or a mode alone. Dotted flags merge into it, as in "
        "-cc.pass_config.fuse_silu_mul=false.",
        aliases=("cc",),
    )
    observability_config: ObservabilityConfig = runtime_option(ObservabilityConfig(), "Logging.")
    optimization_level: int = runtime_option(
        2,
        "0 is eager PyTorch; 1 compiles, with tuned kernels and piecewise graphs; 2 adds the fusions and "
        "full graphs for decode; 3 specialises the small buckets and tunes the kernels to this machine.",
        minimum=0,
        maximum=3,
        aliases=("O",),
    )
    performance_mode: Literal["balanced", "interactivity", "throughput"] = runtime_option(
        "balanced",
        "interactivity adds a bucket for every size up to 32; throughput doubles the default max_num_seqs "
        "and max_num_batched_tokens.",
    )

    speculative_config: SpeculativeConfig | None = runtime_option(
        None,
        'Speculative decoding, as {"method": "ngram"} or {"model": "DRAFT"}. Dotted flags merge into it, as '
        "in -sc.num_speculative_tokens=4.",
        aliases=("sc",),
    )
    structured_outputs_config: StructuredOutputsConfig | None = runtime_option(
        None, 'Structured output, as {"reasoning_parser": "qwen3"}.'
    )
    kv_transfer_config: KVTransferConfig | None = runtime_option(
        None,
        'Passes blocks between engines, as {"kv_connector": "NAME", "kv_role": "kv_producer"}.',
        secret=True,
    )
    kv_events_config: KVEventsConfig | None = runtime_option(
        None, 'Publishes the changes to the prefix cache, as {"enable_kv_cache_events": true}.'
    )
    additional_config: dict[str, Any] = runtime_option(
        {}, "Any JSON object, for plugins to read. The engine itself ignores it."
    )

    def runner_config(self) -> RunnerConfig:
        scheduler = self.scheduler_config
        if scheduler.max_num_seqs is None or scheduler.max_num_batched_tokens is None:
            raise ConfigError("this config is not resolved; build it with EngineArgs.create_engine_config()")
        max_num_seqs = scheduler.max_num_seqs
        if self.speculative_config is not None:
            # To the runner, each drafted token is a sequence.
            wanted = max_num_seqs * (1 + self.speculative_config.max_tokens)
            max_num_seqs = max(max_num_seqs, min(wanted, _ROWS_FOR_DRAFTS, scheduler.max_num_batched_tokens))
        return RunnerConfig(
            model=self.model_config,
            load=self.load_config,
            device=self.device_config,
            attention=self.attention_config,
            kernel=self.kernel_config,
            cache=self.cache_config,
            lora=self.lora_config,
            compilation=self.compilation_config,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=scheduler.max_num_batched_tokens,
            async_scheduling=bool(scheduler.async_scheduling),
            kv_transfer=self.kv_transfer_config,
        )

    def to_dict(self) -> dict[str, Any]:
        """Plain data with secrets masked, fit for logs."""
        return to_json(self)
