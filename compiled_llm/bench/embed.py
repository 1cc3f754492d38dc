"""compiled-llm bench embed: an embedder against sentence-transformers and ONNX Runtime."""

import functools
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from compiled_llm.api.llm import CompiledLLM
from compiled_llm.bench.alternation import ROW_COLUMNS, summarise, take_turns
from compiled_llm.bench.options import BenchArgs, EmbedOptions, RoundOptions
from compiled_llm.bench.report import facts_of, print_report
from model_executor.checkpoint import Checkpoint

Embed = Callable[[list[str]], Any]
# Each peer gets whichever of these is fastest for it.
_BATCH_SIZES = (1, 4, 8, 16, 32)
_TRIAL_SHARE, _QUERIES, _QUERY_TOKENS = 10, 100, 16


def run(args: BenchArgs) -> None:
    load, rounds = args.build(EmbedOptions), args.build(RoundOptions)
    clock = time.process_time if load.cpu_time else time.perf_counter

    def timed(embed: Embed, calls: Sequence[list[str]]) -> float:
        start = clock()
        for texts in calls:
            embed(texts)
        return clock() - start

    with CompiledLLM.from_engine_args(args) as llm:
        tokenizer, rng = llm.get_tokenizer(), random.Random(0)
        lengths = [rng.randint(load.min_len, load.max_len) for _ in range(load.num_prompts)]
        texts, queries = _texts(tokenizer, lengths, rng), _texts(tokenizer, [_QUERY_TOKENS] * _QUERIES, rng)

        def ours(texts: list[str]) -> Any:
            return [each.outputs.embedding for each in llm.embed(texts, use_tqdm=False)]

        # Neighbours in length, so that the trial's batches need as little padding as those of the whole.
        trial = sorted(texts, key=len)[len(texts) // 2 :][: max(_BATCH_SIZES[-1], len(texts) // _TRIAL_SHARE)]
        expected, peers = ours(trial), _peers(llm, load)
        result: dict[str, Any] = {**facts_of(llm.config, measured=False), "tokens": sum(lengths), "rows": []}
        for workload, calls, sample in (
            (f"{len(texts)} texts", [texts], [trial]),
            (
                f"{_QUERIES} queries, one by one",
                [[query] for query in queries],
                [[query] for query in queries],
            ),
        ):
            field: dict[str, Embed] = {"compiled-llm": ours}
            for name, variants in peers.items():
                for embed in variants.values():
                    embed(sample[0][:1])
                best = min(variants, key=lambda each: timed(variants[each], sample))
                field[f"{name} ({best})"] = variants[best]
                result[f"largest difference from {name}"] = float(
                    np.abs(variants[best](trial) - expected).max()
                )
            contenders = {name: functools.partial(timed, embed) for name, embed in field.items()}
            result["rows"] += summarise(workload, take_turns(workload, contenders, [calls] * rounds.rounds))
        result["rows"] = result.pop("rows")
    print_report(result, rounds.json, rows=ROW_COLUMNS)


def _texts(tokenizer: Any, lengths: list[int], rng: random.Random) -> list[str]:
    """Of words that are one token each, so that the lengths are exact."""
    spellings = {tokenizer.decode([number]).strip() for number in range(1000, min(6000, len(tokenizer)))}
    words = sorted(
        word for word in spellings if word.isalpha() and len(tokenizer.tokenize(f"{word} {word}")) == 2
    )
    special = tokenizer.num_special_tokens_to_add()
    return [" ".join(rng.choices(words, k=max(1, length - special))) for length in lengths]


def _peers(llm: CompiledLLM, load: EmbedOptions) -> dict[str, dict[str, Embed]]:
    """The ways to run each. Both use as many threads as the engine."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise ValueError(
            f"{error}; install the peers with: pip install 'compiled-llm[embed-peers]'"
        ) from None
    name, device = llm.config.model_config.model, llm.config.device_config.device
    model = SentenceTransformer(name, device=device)
    peers: dict[str, dict[str, Embed]] = {
        "sentence-transformers": {
            f"batch {size}": functools.partial(model.encode, batch_size=size, show_progress_bar=False)
            for size in _BATCH_SIZES
        }
    }
    if device == "cpu":
        peers["ONNX Runtime"] = {
            f"{kind}, batch {size}": functools.partial(_embed_with_onnx, session, model, size)
            for kind, session in _onnx_sessions(load.onnx_model or name)
            for size in _BATCH_SIZES
        }
    return peers


def _onnx_sessions(name: str) -> Iterator[tuple[str, Any]]:
    """As published, and with the fused attention of ONNX Runtime's own optimizer for transformers."""
    import onnxruntime
    from onnxruntime.transformers.optimizer import optimize_model

    onnxruntime.disable_telemetry_events()
    if (path := Checkpoint(name).file("onnx/model.onnx")) is None:
        raise ValueError(f"{name!r} has no onnx/model.onnx; name an export of it with --onnx-model")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    fused = optimize_model(str(path), opt_level=0).model.SerializeToString()
    for kind, source in (("as published", str(path)), ("fused", fused)):
        yield kind, onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def _embed_with_onnx(session: Any, model: Any, size: int, texts: list[str]) -> np.ndarray:
    """In batches of like length. What follows the transformer is the checkpoint's own modules."""
    encodings = model.tokenizer.backend_tokenizer
    encodings.no_padding()
    ids = [each.ids for each in encodings.encode_batch_fast(texts)]
    order, vectors, names = (
        np.argsort([len(each) for each in ids]),
        [],
        [each.name for each in session.get_inputs()],
    )
    for start in range(0, len(ids), size):
        batch = [ids[index] for index in order[start : start + size]]
        mask = np.arange(len(batch[-1])) < np.array([[len(each)] for each in batch])
        padded = np.full(mask.shape, model.tokenizer.pad_token_id)
        padded[mask] = np.concatenate(batch)
        inputs = {
            "input_ids": padded,
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": np.zeros_like(padded),
        }
        hidden = session.run(None, {name: inputs[name] for name in names})[0]
        features = {
            "token_embeddings": torch.from_numpy(hidden),
            "attention_mask": torch.from_numpy(mask).long(),
        }
        for module in list(model)[1:]:
            features = module.forward(features)
        vectors.append(features["sentence_embedding"].detach().numpy())
    return np.concatenate(vectors)[np.argsort(order)]
