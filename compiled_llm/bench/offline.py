"""What `latency` and `throughput` share. Their flags, defaults and JSON keys are vLLM's."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from compiled_llm.api.llm import CompiledLLM
from compiled_llm.bench import contenders
from compiled_llm.bench.options import OfflineOptions
from compiled_llm.bench.report import aligned
from compiled_llm.bench.workloads import Request


def timer(
    llm: CompiledLLM, options: OfflineOptions, use_tqdm: bool = False
) -> Callable[[list[Request]], float]:
    detokenize = not options.disable_detokenize
    return contenders.engine(llm, use_tqdm=use_tqdm, temperature=1.0, n=options.n, detokenize=detokenize)


def report(result: Mapping[str, Any], table: Mapping[str, Any], options: OfflineOptions) -> None:
    text = json.dumps(result, indent=2)
    print(text if options.json else aligned(table))
    if options.output_json:
        try:
            Path(options.output_json).expanduser().write_text(text + "\n")
        except OSError as error:
            raise ValueError(f"cannot write {options.output_json}: {error.strerror}") from None
