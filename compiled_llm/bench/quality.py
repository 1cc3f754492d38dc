"""compiled-llm bench quality: what quantization costs in perplexity, KL divergence and top-1 agreement."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from compiled_llm.api.llm import CompiledLLM
from compiled_llm.bench import contenders, peers, scoring
from compiled_llm.bench.options import BenchArgs, PeerFolderOptions, QualityOptions
from compiled_llm.bench.report import print_report
from compiled_llm.requests.text_files import read_text
from compiled_llm.tokenizer import load_tokenizer
from model_executor.checkpoint.quantization import declared_quantization

_LOSSY_OPTIONS = ("quantization", "quantization_group_size", "quantize_activations", "kv_cache_dtype")
_COLUMNS = {
    "": "{contender}",
    "perplexity": "{perplexity:.4f}",
    "rise": "{perplexity_rise:+.2%}",
    "mean KL": "{mean_kl:.2e}",
    "same top-1": "{top1_agreement:.2%}",
}


@dataclasses.dataclass(frozen=True)
class Row:
    contender: str
    perplexity: float
    # Against the same engine's unquantized model. The rise is a share, and KL is in nats a token.
    perplexity_rise: float | None = None
    mean_kl: float | None = None
    top1_agreement: float | None = None


def run(args: BenchArgs) -> None:
    options, folder = args.build(QualityOptions), Path(args.build(PeerFolderOptions).peers_dir).resolve()
    if options.text is None:
        raise ValueError("no text is given; name a file with --text")
    text = read_text(options.text)
    if options.llama_cpp:
        peers.require(folder, "llama-perplexity", "llama-quantize")
    # One window at a time needs next to no cache, and no graphs.
    args.set_default("max_num_seqs", 1)
    if (limit := args.set_default("max_model_len", options.window)) < options.window:
        raise ValueError(f"--window {options.window} is more than max_model_len {limit}")
    engine = args.without("skip_tokenizer_init").create_engine_config()
    model, tokenizer = engine.model_config, load_tokenizer(engine)
    assert tokenizer is not None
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
        checkpoint = contenders.checkpoint_of(next(iter(engines.values())).config)
    perplexities: dict[str, float] = {}
    for kind in dict.fromkeys(["F16", *options.llama_cpp] if options.llama_cpp else []):
        gguf = peers.gguf_file(folder, checkpoint, kind)
        own = perplexities[kind] = peers.perplexity(folder, gguf, text, options.window, len(windows))
        rows.append(Row(f"llama.cpp {kind}", own, None if kind == "F16" else own / perplexities["F16"] - 1))
    scored = len(windows) * len(scoring.scored_positions(options.window))
    facts = {"model": model.model, "text": options.text, "windows": len(windows), "scored_tokens": scored}
    print_report({**facts, "rows": rows}, options.json, rows=_COLUMNS)


def _engines(args: BenchArgs, reference_model: str | None) -> dict[str, BenchArgs]:
    """The unquantized one, and then the one that is asked for, if that is another."""
    plain = args.without(*_LOSSY_OPTIONS)
    if reference_model:
        plain.model, plain.revision = reference_model, None
    asked, reference = args.create_engine_config(), plain.create_engine_config()
    model = reference.model_config
    checkpoint = contenders.checkpoint_of(reference)
    if declared_quantization(checkpoint, model.hf_overrides) or peers.is_quantized_gguf(checkpoint):
        raise ValueError(f"{model.model!r} is quantized; name its unquantized model with --reference-model")
    cache = asked.cache_config.kv_cache_dtype
    changes = [
        asked.model_config.quantization or (reference_model and "checkpoint"),
        cache != "auto" and f"{cache} cache",
    ]
    label = ", ".join(change for change in changes if change)
    return {"unquantized": plain, label: args} if label else {"unquantized": args}


def _our_rows(engines: Mapping[str, CompiledLLM], windows: Sequence[list[int]]) -> list[Row]:
    (first, reference), *others = zip(engines, scoring.score(list(engines.values()), windows), strict=True)
    rows = [Row(first, reference.perplexity)]
    for name, own in others:
        rise = own.perplexity / reference.perplexity - 1
        rows.append(Row(name, own.perplexity, rise, own.mean_kl, own.top1_agreement))
    return rows
