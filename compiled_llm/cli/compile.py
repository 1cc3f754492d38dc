"""compiled-llm compile"""

import argparse
import contextlib

from compilation.config import CompilationMode
from compiled_llm.config.engine import EngineConfig
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.parser import add_engine_arguments, read_engine_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser)


def run(namespace: argparse.Namespace) -> None:
    from compiled_llm.speculation.draft_config import target_and_draft
    from compiled_llm.speculation.startup import adapt_config
    from compiled_llm.tokenizer import load_tokenizer

    args = read_engine_arguments(namespace, EngineArgs)
    config = args.create_engine_config()
    compilation = config.compilation_config
    if compilation.mode is not CompilationMode.VLLM_COMPILE:
        raise ValueError("only mode 3 (-O1 and above) is cached, so these settings leave nothing to compile")
    if not compilation.enable_cache:
        raise ValueError("the compile cache is turned off, so nothing would be kept")
    load_tokenizer(config)  # It is cached too, so that the next start imports no Transformers.
    if config.speculative_config is not None:
        has_draft = config.speculative_config.model is not None
        config = adapt_config(args, config)
        if has_draft:
            config, draft = target_and_draft(args, config)
            if draft.compilation_config.mode is CompilationMode.VLLM_COMPILE:
                print(f"Draft model: {_compile(draft)}")
    print(_compile(config))


def _compile(config: EngineConfig) -> str:
    from compiled_llm.api.start_clock import start_clock
    from compiled_llm.executor import start_runner

    compilation = config.compilation_config
    clock = start_clock()
    with contextlib.closing(start_runner(config)) as runner:
        clock.add_runner(runner)
    clock.log()
    report = clock.report
    if not report.cache_stored:
        raise ValueError(
            f"the model compiled, but {compilation.cache_dir} cannot keep it; see the warning above"
        )
    done = "Already compiled" if report.cache_hit else f"Compiled {report.distinct_pieces} distinct pieces"
    return f"{done} in {compilation.cache_dir}"
