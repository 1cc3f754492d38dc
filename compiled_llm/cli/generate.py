"""compiled-llm generate"""

import argparse
import json
import re
import sys
from typing import TYPE_CHECKING, Any

from compilation.options import config, option
from compiled_llm.cli.prompt_file import PromptLine, read_prompts
from compiled_llm.cli.sampling import SamplingOptions, as_list
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.parser import add_engine_arguments, read_engine_arguments, silence_stats
from compiled_llm.requests.inputs import RequestError
from compiled_llm.requests.outputs import RequestOutput
from compiled_llm.requests.sampling_params import SamplingParams

if TYPE_CHECKING:
    from compiled_llm.api.llm import CompiledLLM


@config
class GenerateOptions:
    """Prompts and output. With neither --prompt nor --prompt-file, the prompts are read from stdin."""

    prompt: list[str] = option([], "Text to continue. Repeatable.", shapes_code=False, normalize=as_list)
    prompt_file: str | None = option(
        None,
        "One prompt a line: text, or a JSON object with prompt, prompt_token_ids or messages; - is stdin.",
        shapes_code=False,
    )
    n: int = option(1, "Outputs for each prompt.", shapes_code=False, minimum=1, aliases=("n",))
    json: bool = option(False, "Print one JSON object for each prompt.", shapes_code=False)


class GenerateArgs(EngineArgs):
    extra_configs = (GenerateOptions, SamplingOptions)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser, GenerateArgs)


def run(namespace: argparse.Namespace) -> None:
    from compiled_llm.api.llm import CompiledLLM

    args = read_engine_arguments(namespace, GenerateArgs)
    silence_stats(args)
    options, sampling = args.build(GenerateOptions), args.build(SamplingOptions)
    lines = _gather_prompts(options)
    with CompiledLLM.from_engine_args(args) as llm:
        params = sampling.over(llm.get_default_sampling_params(), max_tokens=128, n=options.n)
        prompts = [_as_prompt(llm, line) for line in lines]
        try:
            _generate(llm, prompts, params, options.json)
        except RequestError as error:
            raise RequestError(_locate(str(error), lines)) from None


def _gather_prompts(options: GenerateOptions) -> list[PromptLine]:
    if "" in options.prompt:
        raise ValueError("--prompt is empty")
    lines = [PromptLine(f"--prompt {text!r:.40}", {"prompt": text}) for text in options.prompt]
    if options.prompt_file is not None:
        return lines + read_prompts(options.prompt_file)
    if not lines and sys.stdin.isatty():
        raise ValueError("no prompt is given; use --prompt TEXT or --prompt-file FILE, or pipe prompts in")
    return lines or read_prompts("-")


def _as_prompt(llm: "CompiledLLM", line: PromptLine) -> Any:
    if "messages" not in line.record:
        return line.record
    try:
        return llm.render_chat([line.record["messages"]])[0]
    except RequestError as error:
        raise RequestError(f"{line.location}: {error}") from None


def _locate(message: str, lines: list[PromptLine]) -> str:
    """Names the line of a refused prompt, which the engine knows only by its index."""
    if match := re.match(r"prompts\[(\d+)\]", message):
        return lines[int(match[1])].location + message[match.end() :]
    return f"{lines[0].location}: {message}" if len(lines) == 1 else message


def _generate(llm: "CompiledLLM", prompts: list[Any], params: SamplingParams, as_json: bool) -> None:
    if as_json:
        for output in llm.generate(prompts, params):
            print(json.dumps(_as_record(output)))
    elif len(prompts) == 1 and params.n == 1:
        for delta in llm.stream(prompts, params):
            print(delta.outputs[0].text, end="", flush=True)
        print()
    else:
        for output in llm.generate(prompts, params):
            for completion in output.outputs:
                print(f"--- {output.prompt or output.prompt_token_ids!r:.100}\n{completion.text}")


def _as_record(output: RequestOutput) -> dict[str, Any]:
    keys = ("text", "token_ids", "finish_reason", "stop_reason")
    return {
        "prompt": output.prompt,
        "prompt_token_ids": output.prompt_token_ids,
        "outputs": [{key: getattr(completion, key) for key in keys} for completion in output.outputs],
    }
