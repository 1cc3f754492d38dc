"""compiled-llm bench compare: the same weights, threads and token counts on other engines."""

import argparse
import contextlib
from pathlib import Path
from typing import Literal

from compilation.options import config, option
from compiled_llm.bench.alternation import alternate, print_rows
from compiled_llm.bench.options import RoundOptions, WorkloadOptions
from compiled_llm.cli.parser import add_engine_arguments, read_engine_arguments, silence_stats
from compiled_llm.engine_args import EngineArgs


@config
class PeerOptions:
    """Whom to compare with."""

    peers: list[Literal["llama.cpp", "openvino", "transformers"]] = option(
        ["llama.cpp"], "The first two run on CPU, and `make peers` installs them.", shapes_code=False
    )
    peers_dir: str = option(".peers", "Where they are installed.", shapes_code=False)


class CompareArgs(EngineArgs):
    extra_configs = (PeerOptions, WorkloadOptions, RoundOptions)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser, CompareArgs)


def run(namespace: argparse.Namespace) -> None:
    import torch

    from compiled_llm.bench import contenders, machine
    from compiled_llm.bench.peers import gguf_file
    from compiled_llm.llm import CompiledLLM
    from model_executor.checkpoint import Checkpoint

    args = read_engine_arguments(namespace, CompareArgs)
    silence_stats(args)
    options, rounds = args.build(PeerOptions), args.build(RoundOptions)
    folder = Path(options.peers_dir).resolve()
    if set(options.peers) - {"transformers"} and not (folder / "llama-batched-bench").exists():
        raise ValueError(
            f"no peers are installed in {folder}; run: python -m compiled_llm.bench.peers {folder}"
        )
    with contextlib.ExitStack() as stack:
        llm = stack.enter_context(CompiledLLM.from_engine_args(args))
        model, device, threads = (
            llm.config.model_config,
            llm.config.device_config.device,
            torch.get_num_threads(),
        )
        checkpoint = Checkpoint(
            model.model, model.revision, llm.config.load_config.download_dir, model.hf_token
        )
        field = {"compiled-llm": contenders.engine(llm)}
        if "llama.cpp" in options.peers:
            field["llama.cpp F16"] = contenders.llama_cpp(folder, gguf_file(folder, checkpoint), threads)
        if "openvino" in options.peers:
            field["OpenVINO GenAI"] = contenders.openvino(
                folder, gguf_file(folder, checkpoint), threads, stack
            )
        if "transformers" in options.peers:
            from transformers import AutoModelForCausalLM

            dtype = torch.float32 if device == "cpu" else "auto"
            loaded = AutoModelForCausalLM.from_pretrained(model.model, revision=model.revision, dtype=dtype)
            field["Transformers"] = contenders.transformers(loaded.to(device))
        rows = alternate(
            field, args.build(WorkloadOptions).workloads, rounds.rounds, contenders.vocab_size(llm)
        )
        # The other peers have processes of their own.
        memory = (
            {}
            if "transformers" in options.peers
            else {"peak_resident_mb": machine.peak_resident_bytes() // 10**6}
        )
        print_rows(rows, {"model": model.model, **memory, **machine.describe(device)}, rounds.json)
