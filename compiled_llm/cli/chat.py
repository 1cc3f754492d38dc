"""compiled-llm chat"""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from compilation.options import config, option
from compiled_llm.cli.images import image_argument, user_message
from compiled_llm.cli.in_order import failure_of
from compiled_llm.cli.sampling import SamplingOptions, as_list
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.parser import add_engine_arguments, read_engine_arguments, silence_stats
from compiled_llm.config.seeds import ensure_seed
from compiled_llm.requests.inputs import Prompt, RequestError
from compiled_llm.requests.sampling_params import SamplingParams

if TYPE_CHECKING:
    from compiled_llm.api.llm import CompiledLLM


@config
class ChatOptions:
    """Each line is a message. /reset forgets the conversation, Ctrl-C stops a reply, /exit or Ctrl-D ends."""

    system_prompt: str | None = option(None, "A system message to start with.")
    image: list[str] = option(
        [],
        "An image's file or URL for the first message. Repeatable. /image FILE adds one to the next message.",
        normalize=as_list,
    )
    chat_template: str | None = option(
        None, "A Jinja file, or Jinja text, that replaces the model's template."
    )


class ChatArgs(EngineArgs):
    extra_configs = (ChatOptions, SamplingOptions)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser, ChatArgs)


def run(namespace: argparse.Namespace) -> None:
    from compiled_llm.api.llm import CompiledLLM
    from compiled_llm.chat.templates import load_template

    args = read_engine_arguments(namespace, ChatArgs)
    silence_stats(args)
    options, sampling = args.build(ChatOptions), args.build(SamplingOptions)
    template = load_template(options.chat_template)
    opening = [{"role": "system", "content": options.system_prompt}] if options.system_prompt else []
    images = list(map(image_argument, options.image))
    ensure_seed(args)
    with CompiledLLM.from_engine_args(args) as llm:
        params = sampling.over(llm.get_default_sampling_params(), max_tokens=None)
        history = opening
        for text in _user_lines():
            if text == "/reset":
                history, images = opening, []
                continue
            try:
                if text.startswith("/image "):
                    images.append(image_argument(text.removeprefix("/image ").strip()))
                    continue
                asked, images = [*history, user_message(text, images)], []
                (prompt,) = llm.render_chat(asked, chat_template=template)
                history = [*asked, {"role": "assistant", "content": _reply(llm, prompt, params)}]
            except RequestError as error:
                if not sys.stdin.isatty():
                    raise
                print(f"{error}\n/reset starts a new conversation.", file=sys.stderr)


def _user_lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        print(ChatOptions.__doc__, file=sys.stderr)
        # Importing it gives input() line editing and history.
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401
    while True:
        try:
            text = input("> " if interactive and sys.stdout.isatty() else "").strip("\ufeff \t\r")
        except EOFError:
            return
        if text in ("/exit", "/quit"):
            return
        if text:
            yield text


def _reply(llm: "CompiledLLM", prompt: Prompt, params: SamplingParams) -> str:
    """Prints the reply as it comes. In a terminal, Ctrl-C keeps what there is of it."""
    pieces = []
    with contextlib.closing(llm.stream(prompt, params)) as deltas:
        try:
            for delta in deltas:
                pieces.append(delta.outputs[0].text)
                print(pieces[-1], end="", flush=True)
                if failure := failure_of(delta):
                    print(flush=True)
                    raise RequestError(failure)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
    print(flush=True)
    return "".join(pieces)
