"""What `latency` and `throughput` share. Their flags, defaults and JSON keys are vLLM's."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compilation.options import config, option
from compiled_llm.bench.workloads import Request, check_fits
from compiled_llm.requests.sampling_params import SamplingParams

if TYPE_CHECKING:
    from compiled_llm.api.llm import CompiledLLM


@config
class OfflineOptions:
    """Sampling and output."""

    n: int = option(1, "Outputs for each prompt.", shapes_code=False, minimum=1)
    disable_detokenize: bool = option(False, "Leave the outputs as token ids.", shapes_code=False)
    json: bool = option(False, "Print JSON instead of a table.", shapes_code=False)
    output_json: str | None = option(None, "Also save the result in this file.", shapes_code=False)

    def check_output(self) -> None:
        path = Path(self.output_json or "").expanduser()
        if self.output_json and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"cannot write {self.output_json}: name a file in a folder that exists")


def time_requests(
    llm: "CompiledLLM", requests: list[Request], options: OfflineOptions, use_tqdm: bool = False
) -> float:
    """At temperature 1, with end-of-sequence ignored."""
    check_fits(requests, llm.config.model_config.max_model_len)
    prompts: Any = [{"prompt_token_ids": request.prompt} for request in requests]
    shared: dict[str, Any] = {
        "n": options.n,
        "ignore_eos": True,
        "detokenize": not options.disable_detokenize,
    }
    params = [
        SamplingParams(temperature=1.0, max_tokens=request.output_tokens, **shared) for request in requests
    ]
    llm.reset_prefix_cache()
    start = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=use_tqdm)
    return time.perf_counter() - start


def report(result: Mapping[str, Any], table: Mapping[str, str], options: OfflineOptions) -> None:
    text = json.dumps(result, indent=2)
    width = max(map(len, table))
    print(text if options.json else "\n".join(f"{name:<{width}}  {value}" for name, value in table.items()))
    if options.output_json:
        try:
            Path(options.output_json).expanduser().write_text(text + "\n")
        except OSError as error:
            raise ValueError(f"cannot write {options.output_json}: {error.strerror}") from None
