"""compiled-llm bench"""

import argparse
import importlib

from compiled_llm.bench.options import parse
from compiled_llm.config.parser import Parser

# Each is a module of `compiled_llm.bench`, whose `run` takes what `parse` returns.
BENCHMARKS = {
    "latency": "The time of one batch.",
    "throughput": "Requests and tokens a second, over many prompts.",
    "quality": "Perplexity, KL and top-1 agreement against the unquantized model.",
    "compare": "Against llama.cpp, OpenVINO GenAI and Transformers.",
    "embed": "An embedder, against sentence-transformers and ONNX Runtime.",
    "images": "From an image to the first token, against Transformers.",
    "plot": "Draws saved results of compare.",
    "levels": "Each optimization level, and -O2 less each of its parts.",
    "startup": "Process start to first token, warm and cold, against Transformers.",
    "serve": "Streaming clients on a server, against the offline engine.",
    "speculation": "Speculative decoding, against the same engine without it.",
    "host": "The share of a step that goes to scheduling, inputs, sampling and detokenizing.",
    "gpu_host": "The host's time for a decode step of the CUDA path. It needs no GPU.",
    "prefix": "Requests that arrive together with a common prefix, against one of them.",
    "tiers": "A long prompt's first token from a folder of blocks, and what a miss costs.",
    "ranks": "One model split over several ranks, against a single rank.",
    "stages": "A pipeline, against one engine on the cores or the GPU of one stage.",
    "replicas": "Several replicas of a model, against one.",
    "weights": "Changing the weights of a running engine.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "benchmark", choices=BENCHMARKS, help=" ".join(f"{k}: {v}" for k, v in BENCHMARKS.items())
    )
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="MODEL and flags; see BENCHMARK --help.")


def run(namespace: argparse.Namespace) -> None:
    name = namespace.benchmark
    parser = Parser(prog=f"compiled-llm bench {name}", description=BENCHMARKS[name], allow_abbrev=False)
    args = parse(name, parser, namespace.flags)
    importlib.import_module(f"compiled_llm.bench.{name}").run(args)
