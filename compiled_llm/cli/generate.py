"""compiled-llm generate"""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from compilation.collector import collector_paused
from compilation.options import config, option
from compiled_llm.cli.images import image_argument, user_message
from compiled_llm.cli.in_order import failure_of, print_in_order
from compiled_llm.cli.prompt_file import PromptLine, read_prompts
from compiled_llm.cli.sampling import SamplingOptions, as_list
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.parser import add_engine_arguments, read_engine_arguments, silence_stats
from compiled_llm.config.seeds import ensure_seed
from compiled_llm.requests.inputs import RequestError
from compiled_llm.requests.outputs import RequestOutput

if TYPE_CHECKING:
    from compiled_llm.api.llm import CompiledLLM


@config
class GenerateOptions:
    """Prompts and output. With neither --prompt nor --prompt-file, the prompts are read from stdin."""

    prompt: list[str] = option([], "Text to continue. Repeatable.", normalize=as_list)
    prompt_file: str | None = option(
        None,
        "One prompt a line: text, or a JSON object with prompt, prompt_token_ids or messages; - is stdin.",
    )
    chat: bool = option(False, "Send each text prompt as a user's message, through the chat template.")
    image: list[str] = option(
        [],
        "An image's file or URL, shown before each text prompt. Repeatable. Implies --chat.",
        normalize=as_list,
    )
    n: int = option(1, "Outputs for each prompt.", minimum=1, aliases=("n",))
    json: bool = option(False, "Print one JSON object for each prompt.")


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
    images = list(map(image_argument, options.image))
    ensure_seed(args)
    with CompiledLLM.from_engine_args(args) as llm:
        params = sampling.over(llm.get_default_sampling_params(), max_tokens=128, n=options.n)
        if len(lines) == 1 and params.n == 1 and not options.json:
            with _naming(lines[0]):
                deltas = llm.stream(_as_prompt(llm, lines[0], options.chat, images), params)
            for delta in deltas:
                print(delta.outputs[0].text, end="", flush=True)
            print()
            if failure := failure_of(delta):
                raise ValueError(f"{lines[0].location}: {failure}")
            return
        requests, prepared = [], llm.engine.requests.prepare(params)
        # Over many prompts, collecting would delay the first output and find nothing to free.
        with collector_paused():
            for index, line in enumerate(lines):
                with _naming(line):
                    prompt = _as_prompt(llm, line, options.chat, images)
                    requests.append(llm.engine.requests.create(prompt, prepared, prompt_index=index))
        failures = []

        def show(output: RequestOutput) -> str:
            line = lines[output.prompt_index]
            if failure := failure_of(output):
                failures.append(f"{line.location}: {failure}")
            return _as_json(output) if options.json else _as_text(output, line)

        print_in_order(llm.engine, requests, show)
        if failures:
            raise ValueError(
                f"{len(failures)} of {len(lines)} prompts ended in an error, first {failures[0]}"
            )


def _gather_prompts(options: GenerateOptions) -> list[PromptLine]:
    if "" in options.prompt:
        raise ValueError("--prompt is empty")
    lines = [PromptLine(f"--prompt {text!r:.40}", {"prompt": text}) for text in options.prompt]
    if options.prompt_file is not None:
        return lines + read_prompts(options.prompt_file)
    if not lines and sys.stdin.isatty():
        raise ValueError("no prompt is given; use --prompt TEXT or --prompt-file FILE, or pipe prompts in")
    return lines or read_prompts("-")


def _as_prompt(llm: "CompiledLLM", line: PromptLine, chat: bool, images: list[Any]) -> Any:
    messages = line.record.get("messages")
    if images and "prompt" not in line.record:
        raise RequestError("--image goes only with a text prompt; put the image into the line's messages")
    if (chat or images) and "prompt" in line.record:
        messages = [user_message(line.record["prompt"], images)]
    return llm.render_chat([messages])[0] if messages else line.record


@contextlib.contextmanager
def _naming(line: PromptLine) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{line.location}: {error}") from None


def _as_text(output: RequestOutput, line: PromptLine) -> str:
    # With --chat, the user's words say more than the start of the template does.
    prompt = line.record.get("prompt") or output.prompt or output.prompt_token_ids
    return "\n".join(f"--- {prompt!r:.100}\n{completion.text}" for completion in output.outputs)


def _as_json(output: RequestOutput) -> str:
    keys = ("text", "token_ids", "finish_reason", "stop_reason")
    record = {
        "prompt": output.prompt,
        "prompt_token_ids": output.prompt_token_ids,
        "outputs": [{key: getattr(completion, key) for key in keys} for completion in output.outputs],
    }
    return json.dumps(record)
