"""compiled-llm bench quality: what quantization costs in perplexity, KL divergence and top-1 agreement."""

import argparse
import contextlib
import copy
import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from compilation.options import config, option
from compiled_llm.bench.options import PeerFolderOptions
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.parser import add_engine_arguments, read_engine_arguments, silence_stats
from compiled_llm.requests.text_files import read_text

if TYPE_CHECKING:
    from compiled_llm.api.llm import CompiledLLM

_LOSSY_OPTIONS = ("quantization", "quantization_group_size", "quantize_activations", "kv_cache_dtype")


@config
class QualityOptions:
    """The text, and what to compare with."""

    text: str | None = option(None, "The text file to score. Required.", shapes_code=False)
    window: int = option(512, "Tokens in a window. Its second half is scored.", shapes_code=False, minimum=4)
    num_windows: int | None = option(
        None, "Stop after this many. Default: all.", shapes_code=False, minimum=1
    )
    reference_model: str | None = option(
        None, "The unquantized model, if MODEL is a quantized checkpoint.", shapes_code=False
    )
    llama_cpp: list[Literal["F16", "Q8_0", "Q4_0"]] = option(
        [], "Also report llama.cpp's perplexity with these types, against its F16.", shapes_code=False
    )
    json: bool = option(False, "Print JSON instead of a table.", shapes_code=False)


class QualityArgs(EngineArgs):
    extra_configs = (QualityOptions, PeerFolderOptions)

    def unquantized(self) -> Self:
        """Without the options that lose precision, whether they came as flags or in a file."""
        plain = copy.copy(self)
        for name in _LOSSY_OPTIONS:
            setattr(plain, name, None)
        plain._files = {
            path: {
                key: value for key, value in entries.items() if key.replace("-", "_") not in _LOSSY_OPTIONS
            }
            for path, entries in self._files.items()
        }
        return plain


@dataclasses.dataclass(frozen=True)
class Row:
    contender: str
    perplexity: float
    # Against the same engine's unquantized model. The rise is a share, and KL is in nats a token.
    perplexity_rise: float | None = None
    mean_kl: float | None = None
    top1_agreement: float | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser, QualityArgs)


def run(namespace: argparse.Namespace) -> None:
    from compiled_llm.api.llm import CompiledLLM
    from compiled_llm.bench import contenders, peers, scoring
    from compiled_llm.tokenizer import Tokenizer

    args = read_engine_arguments(namespace, QualityArgs)
    silence_stats(args)
    options, folder = args.build(QualityOptions), Path(args.build(PeerFolderOptions).peers_dir).resolve()
    if options.text is None:
        raise ValueError("no text is given; name a file with --text")
    text = read_text(options.text)
    if options.llama_cpp:
        peers.require(folder, "llama-perplexity", "llama-quantize")
    _fit_to_window(args, options.window)
    engine = args.create_engine_config()
    model = engine.model_config
    name = model.tokenizer or model.model
    revision = model.revision if name == model.model else None
    tokenizer = Tokenizer(name, revision, engine.load_config.download_dir, model.hf_token)
    windows = scoring.cut_windows(tokenizer, text, options.window)
    # llama.cpp refuses a text of fewer than two.
    if len(windows) < (needed := 2 if options.llama_cpp else 1):
        raise ValueError(
            f"{options.text} has fewer than {needed * options.window} tokens; "
            "use a longer text or a smaller --window"
        )
    windows = windows[: options.num_windows]

    with contextlib.ExitStack() as stack:
        engines = {
            label: stack.enter_context(CompiledLLM.from_engine_args(engine_args))
            for label, engine_args in _engines(args, options.reference_model).items()
        }
        rows = _our_rows(engines, windows)
        checkpoint = contenders.checkpoint_of(next(iter(engines.values())))
    perplexities: dict[str, float] = {}
    for kind in dict.fromkeys(["F16", *options.llama_cpp] if options.llama_cpp else []):
        gguf = peers.gguf_file(folder, checkpoint, kind)
        own = perplexities[kind] = peers.perplexity(folder, gguf, text, options.window, len(windows))
        rows.append(Row(f"llama.cpp {kind}", own, None if kind == "F16" else own / perplexities["F16"] - 1))
    scored = len(windows) * len(scoring.scored_positions(options.window))
    facts = {"model": model.model, "text": options.text, "windows": len(windows), "scored_tokens": scored}
    _print(rows, facts, options.json)


def _fit_to_window(args: QualityArgs, window: int) -> None:
    """One window at a time needs next to no cache, and no graphs."""
    settings = args.explicit_settings()
    if not settings.is_explicit("max_model_len"):
        args.max_model_len = window
    elif (settings["max_model_len"] or window) < window:
        raise ValueError(f"--window {window} is more than max_model_len {settings['max_model_len']}")
    if not settings.is_explicit("max_num_seqs"):
        args.max_num_seqs = 1


def _engines(args: QualityArgs, reference_model: str | None) -> dict[str, QualityArgs]:
    """The unquantized one, and then the one that is asked for, if that is another."""
    from model_executor.checkpoint import Checkpoint
    from model_executor.loader.compressed import checkpoint_schemes

    plain = args.unquantized()
    if reference_model:
        plain.model, plain.revision = reference_model, None
    asked, reference = args.create_engine_config(), plain.create_engine_config()
    model = reference.model_config
    checkpoint = Checkpoint(model.model, model.revision, reference.load_config.download_dir, model.hf_token)
    if checkpoint_schemes(checkpoint, model.hf_overrides):
        raise ValueError(f"{model.model!r} is quantized; name its unquantized model with --reference-model")
    cache = asked.cache_config.kv_cache_dtype
    changes = [
        asked.model_config.quantization or (reference_model and "checkpoint"),
        cache != "auto" and f"{cache} cache",
    ]
    label = ", ".join(change for change in changes if change)
    return {"unquantized": plain, label: args} if label else {"unquantized": args}


def _our_rows(engines: Mapping[str, "CompiledLLM"], windows: Sequence[list[int]]) -> list[Row]:
    from compiled_llm.bench.scoring import score

    (first, reference), *others = zip(engines, score(list(engines.values()), windows), strict=True)
    rows = [Row(first, reference.perplexity)]
    for name, own in others:
        rise = own.perplexity / reference.perplexity - 1
        rows.append(Row(name, own.perplexity, rise, own.mean_kl, own.top1_agreement))
    return rows


def _print(rows: Sequence[Row], facts: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps({**facts, "rows": [dataclasses.asdict(row) for row in rows]}, indent=2))
        return
    for name, value in facts.items():
        print(f"{name}: {value}")
    width = max(len(row.contender) for row in rows)
    print(f"\n{'':<{width}}  perplexity        rise     mean KL  same top-1")
    for row in rows:
        cells = zip(dataclasses.astuple(row)[1:], (".4f", "+.2%", ".2e", ".2%"), strict=True)
        figures = "".join(f"{'' if value is None else format(value, style):>12}" for value, style in cells)
        print(f"{row.contender:<{width}}{figures}".rstrip())
