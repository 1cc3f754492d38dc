"""The flags of every benchmark. They are apart from the benchmarks so that --help imports no torch."""

import argparse
import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

from compilation.config import PassConfig
from compilation.options import config, option, options_of
from compiled_llm.config.engine_args import AsyncEngineArgs, EngineArgs
from compiled_llm.config.parser import Parser, add_engine_arguments, read_engine_arguments, silence_stats
from compiled_llm.config.settings import Settings

PASS_VARIANTS = {f"no_{name}": name for name in options_of(PassConfig)}
# What each changes in the default engine, against which all are measured.
ENGINE_VARIANTS: dict[str, dict[str, Any]] = {
    "O0": {"optimization_level": 0},
    "eager_kernels": {"enforce_eager": True},
    "O1": {"optimization_level": 1},
    "O3": {"optimization_level": 3},
    "no_graphs": {"compilation_config.cudagraph_mode": "NONE"},
    "small_pool": {"num_gpu_blocks_override": 640},
    "just_compiled": {"compilation_config.enable_cache": False},
    **{variant: {f"compilation_config.pass_config.{name}": False} for variant, name in PASS_VARIANTS.items()},
}
_VARIANTS = (*ENGINE_VARIANTS, "sampling", "busy_core")
_Variant: Any = Literal[_VARIANTS]


class BenchArgs(EngineArgs):
    """The engine's options, with ways to derive those of the engines that it is compared with."""

    __slots__ = ("left_out",)

    def changed(self, **changes: Any) -> Self:
        other = copy.copy(self)
        for name, value in changes.items():
            setattr(other, name, value)
        return other

    def without(self, *names: str) -> Self:
        """Whether they came as flags or in a file."""
        other = copy.copy(self)
        other.left_out = names
        return other

    def set_default(self, name: str, value: Any) -> Any:
        """Sets an option unless the user has, and returns the value that holds."""
        if not self.explicit_settings().is_explicit(name):
            setattr(self, name, value)
        return self.explicit_settings()[name]

    def explicit_settings(self) -> Settings:
        settings = super().explicit_settings()
        for name in getattr(self, "left_out", ()):
            settings.unset(name)
        return settings


@config
class RoundOptions:
    """Repetition and output."""

    rounds: int = option(5, "How often each contender takes its turn.", minimum=1)
    json: bool = option(False, "Print JSON instead of a table.")


Workload = Literal["single", "prefill", "batch", "mixed", "long"]


@config
class WorkloadOptions:
    """What to run."""

    workloads: list[Workload] = option(["single", "prefill", "batch"], "The standard workloads to time.")


@config
class PeerFolderOptions:
    """The other engines."""

    peers_dir: str = option(".peers", "Where `make peers` has installed them.")


@config
class OfflineOptions:
    """Sampling and output."""

    n: int = option(1, "Outputs for each prompt.", minimum=1)
    disable_detokenize: bool = option(False, "Leave the outputs as token ids.")
    json: bool = option(False, "Print JSON instead of a table.")
    output_json: str | None = option(None, "Also save the result in this file.")

    def check_output(self) -> None:
        path = Path(self.output_json or "").expanduser()
        if self.output_json and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"cannot write {self.output_json}: name a file in a folder that exists")


@config
class LatencyOptions:
    """The batch, which has new random tokens in every run."""

    input_len: int = option(32, "Tokens in a prompt.", minimum=1)
    output_len: int = option(128, "Tokens in an output.", minimum=1)
    batch_size: int = option(8, "Prompts in the batch.", minimum=1)
    num_iters_warmup: int = option(10, "Runs that are not timed.", minimum=0)
    num_iters: int = option(30, "Timed runs.", minimum=1)


@config
class ThroughputOptions:
    """The requests."""

    dataset_name: Literal["random"] = option("random", "Prompts are random token ids.")
    num_prompts: int = option(1000, "Requests.", minimum=1)
    input_len: int = option(1024, "Tokens in a prompt, after its prefix.", minimum=1)
    output_len: int = option(128, "Tokens in an output.", minimum=1)
    prefix_len: int = option(0, "Tokens that all prompts begin with.", minimum=0)
    random_input_len: int | None = option(None, "Replaces --input-len.", minimum=1)
    random_output_len: int | None = option(None, "Replaces --output-len.", minimum=1)
    random_prefix_len: int | None = option(None, "Replaces --prefix-len.", minimum=0)
    random_range_ratio: float = option(
        0.0, "Lengths vary by up to this share, either way.", minimum=0, maximum=1
    )


@config
class QualityOptions:
    """The text, and what to compare with."""

    text: str | None = option(None, "The text file to score. Required.")
    window: int = option(512, "Tokens in a window. Its second half is scored.", minimum=4)
    num_windows: int | None = option(None, "Stop after this many. Default: all.", minimum=1)
    reference_model: str | None = option(None, "The unquantized model, if MODEL is a quantized checkpoint.")
    llama_cpp: list[Literal["F16", "Q8_0", "Q4_0"]] = option(
        [], "Also report llama.cpp's perplexity with these types, against its F16."
    )
    json: bool = option(False, "Print JSON instead of a table.")


@config
class PeerOptions:
    """Whom to compare with."""

    peers: list[Literal["llama.cpp", "openvino", "transformers"]] = option(
        ["llama.cpp"], "The first two run on CPU, and `make peers` installs them."
    )
    levels: list[int] = option([], "Our optimization levels to run side by side.", minimum=0, maximum=3)
    bare_loops: bool = option(
        False, "On CPU, let the loops that set the machine's limit take turns too, to show how steady it is."
    )
    plot: str | None = option(None, "Also draw the result into this SVG file.")


@config
class VariantOptions:
    """What to set beside -O2."""

    variants: list[_Variant] = option(
        list(_VARIANTS),
        "Each is an engine of its own, but for sampling, which is -O2 at temperature 0.8 and top-p 0.95, and "
        "busy_core, which is -O2 beside a process that keeps one core busy.",
    )


@config
class ServeBenchOptions:
    """The load: greedy requests on random token ids, which ignore end-of-sequence."""

    base_url: str | None = option(
        None, "A running server, which knows the model as MODEL. Default: start one."
    )
    num_prompts: int = option(16, "Requests in a run.", minimum=1)
    max_concurrency: int = option(16, "Clients.", minimum=1)
    input_len: int = option(128, "Tokens in a prompt.", minimum=1)
    output_len: int = option(64, "Tokens in an output.", minimum=2)
    repetitions: int = option(3, "Timed runs, after one to warm up.", minimum=1)
    json: bool = option(False, "Print JSON instead of a table.")


class ServeArgs(BenchArgs, AsyncEngineArgs):
    extra_configs = (ServeBenchOptions, *AsyncEngineArgs.extra_configs)


@config
class SpeculationOptions:
    """What to run."""

    workloads: list[Literal["edit", "chat", "batch"]] = option(
        ["edit", "chat", "batch"],
        "edit and chat are greedy, one prompt at a time; batch is the standard workload.",
    )
    num_prompts: int = option(3, "Prompts of edit and of chat in a round.", minimum=1, maximum=3)
    output_len: int = option(160, "Most tokens in an answer of edit and chat.", minimum=1)


@config
class HostOptions:
    """What to time."""

    batch_sizes: list[int] = option([1, 64], "Sequences that decode together.", minimum=1)
    decode_steps: int = option(16, "Steps to time in each round.", minimum=1)
    waiting: list[int] = option([1000, 10000], "Requests that wait while more are added.", minimum=0)


@config
class GpuHostOptions:
    """What to time."""

    sequences: int = option(256, "Sequences that decode together.", minimum=1)
    contexts: list[int] = option([1024, 4096], "Tokens that each sequence starts with.", minimum=2)
    decode_steps: int = option(32, "Steps to time in each round.", minimum=1)


@config
class ImageOptions:
    """The pictures, which are drawn."""

    width: int = option(1024, "In pixels.", minimum=2)
    height: int = option(768, "In pixels.", minimum=2)
    cpu_time: bool = option(False, "Measure CPU time, which on one thread is of use on a busy machine.")


@config
class EmbedOptions:
    """The texts, and the peers."""

    num_prompts: int = option(1000, "Texts.", minimum=1)
    min_len: int = option(10, "Fewest tokens in a text.", minimum=1)
    max_len: int = option(250, "Most tokens in a text.", minimum=1)
    onnx_model: str | None = option(None, "A name or folder that has onnx/model.onnx. Default: the model.")
    cpu_time: bool = option(False, "Measure CPU time, which on one thread is of use on a busy machine.")


@config
class PrefixOptions:
    """The requests, which each want one token."""

    num_prompts: int = option(16, "Requests that arrive together.", minimum=2)
    prefix_len: int = option(1000, "Tokens that they have in common.", minimum=1)
    input_len: int = option(4, "Tokens of its own that each has after those.", minimum=1)


@config
class TierOptions:
    """The prompt. Its blocks go to a temporary folder, inside --kv-offloading-dir if that is given."""

    input_len: int = option(4000, "Tokens in the prompt.", minimum=257)
    turn_len: int = option(
        0, "If given, only a miss is timed, and the engines take turns after so many tokens.", minimum=0
    )


@config
class ReplicaBenchOptions:
    """The load: copies of the mixed workload, all streamed at once. --data-parallel-size defaults to 2."""

    copies: int = option(4, "Copies of the workload in a round.", minimum=1)
    threads: int = option(1, "CPU threads of each engine.", minimum=1)


class ReplicasArgs(BenchArgs, AsyncEngineArgs):
    extra_configs = (ReplicaBenchOptions, RoundOptions, *AsyncEngineArgs.extra_configs)


@config
class StageBenchOptions(WorkloadOptions):
    """What to run. --pipeline-parallel-size defaults to 2."""

    workloads: list[Workload] = option(["mixed"], "The standard workloads to time.")
    threads: int = option(1, "CPU threads of each stage, and of the engine without stages.", minimum=1)


@config
class MeasurementOptions:
    """What to measure."""

    measurements: list[Literal["update", "lora", "sleep"]] = option(
        ["update", "lora", "sleep"],
        "update: all weights, in decode steps. lora: the speed of `batch` with four rank-16 adapters on "
        "every projection, against an engine without LoRA. sleep: the memory that level 2 gives back.",
    )


# A server's arguments are pickled for its process, so their classes must have names.
_SERVING_ARGS = {"serve": ServeArgs, "replicas": ReplicasArgs}
_CONFIGS = {
    "latency": (LatencyOptions, OfflineOptions),
    "throughput": (ThroughputOptions, OfflineOptions),
    "quality": (QualityOptions, PeerFolderOptions),
    "compare": (PeerOptions, PeerFolderOptions, WorkloadOptions, RoundOptions),
    "levels": (VariantOptions, WorkloadOptions, RoundOptions),
    "speculation": (SpeculationOptions, RoundOptions),
    "host": (HostOptions, RoundOptions),
    "gpu_host": (GpuHostOptions, RoundOptions),
    "embed": (EmbedOptions, RoundOptions),
    "images": (ImageOptions, RoundOptions),
    "prefix": (PrefixOptions, RoundOptions),
    "tiers": (TierOptions, RoundOptions),
    "ranks": (WorkloadOptions, RoundOptions),
    "stages": (StageBenchOptions, RoundOptions),
    "weights": (MeasurementOptions, RoundOptions),
}


def parse(benchmark: str, parser: Parser, flags: Sequence[str]) -> BenchArgs | argparse.Namespace:
    """What the benchmark's `run` takes."""
    if add_arguments := {"plot": _add_plot_arguments, "startup": _add_startup_arguments}.get(benchmark):
        add_arguments(parser)
        return parser.parse_strictly(flags)
    kind = _SERVING_ARGS.get(benchmark) or type("Args", (BenchArgs,), {"extra_configs": _CONFIGS[benchmark]})
    add_engine_arguments(parser, kind)
    args: BenchArgs = read_engine_arguments(parser.parse_strictly(flags), kind)
    silence_stats(args)
    return args


def _add_plot_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", nargs="+", metavar="RESULT", help="A file that `compare --json` printed.")
    parser.add_argument("--output", "-o", required=True, metavar="FILE", help="The SVG file to write.")


def _add_startup_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument(
        "--engine-flags", default="", help="Flags for our starts, as one string: --engine-flags=-O1."
    )
    parser.add_argument(
        "--rounds", type=int, default=3, help="How often each start takes its turn. Default: 3."
    )
    parser.add_argument(
        "--also",
        action="append",
        default=[],
        metavar="'MODEL [flags]'",
        help="Also start this model warm, and compare that with the first one's warm start. Repeatable.",
    )
    parser.add_argument("--layers", action="store_true", help="Also start cold with twice the layers.")
    parser.add_argument("--json", action="store_true", help="Print JSON instead of a table.")
