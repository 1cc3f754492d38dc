"""Derives the draft model's config from the target's arguments, and shares the memory between the two."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

import tokenizers

from compilation.errors import ConfigError
from compilation.options import options_of
from compiled_llm.config.engine import EngineConfig
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.parallel import ParallelConfig
from compiled_llm.config.resolve import resolve
from compiled_llm.plugins import load_plugins
from kv.sizing import host_memory_available, least_bytes
from model_executor.checkpoint import Checkpoint, CheckpointError
from model_executor.config import LoRAConfig, ModelConfig, ShardConfig
from model_executor.models.selection import find_spec
from model_executor.models.spec import ModelSpec

if TYPE_CHECKING:
    from model_executor.loader.survey import Survey

_TARGETS_OWN = (
    "speculative_config",
    "tokenizer",
    "revision",
    "hf_overrides",
    "model_impl",
    "weight_dtype",
    "quantization",
    "quantization_group_size",
    "quantize_activations",
    "logprobs_mode",
    *("kv_offloading_size", "kv_offloading_dir", "kv_offloading_dir_size"),
    *("kv_transfer_config", "kv_events_config"),
    *options_of(ParallelConfig),
    *options_of(LoRAConfig),
)
# Drafts pay only for a few sequences at a time, and one that does not fit goes on without.
_DRAFT_POOL_SHARE = 0.05
# Weighs state that grows with a sequence against state that does not.
_TYPICAL_TOKENS = 2048


def target_and_draft(args: EngineArgs, target: EngineConfig) -> tuple[EngineConfig, EngineConfig]:
    """Reads no weights. A pool whose bytes the user gave is split, so that both hold as many tokens."""
    speculative, model = target.speculative_config, target.model_config
    assert speculative and speculative.model and model.max_model_len
    download_dir = target.load_config.download_dir
    target_files = Checkpoint(model.model, model.revision, download_dir, model.hf_token)
    draft_files = Checkpoint(speculative.model, speculative.revision, download_dir, model.hf_token)
    drafting = ModelConfig(
        speculative.model, trust_remote_code=model.trust_remote_code, language_model_only=True
    )
    draft_spec = find_spec(draft_files, drafting, target.load_config, target.compilation_config)
    _require_same_vocabulary(target_files, draft_files)

    limit = draft_spec.max_position_embeddings
    if (speculative.max_model_len or 0) > limit:
        raise ConfigError(
            f"speculative_config: max_model_len must be at most {limit}, the draft model's limit; "
            f"got {speculative.max_model_len}"
        )
    settings = args.explicit_settings()
    for name in _TARGETS_OWN:
        settings.unset(name)
    own = {
        "model": speculative.model,
        "revision": speculative.revision,
        "quantization": speculative.quantization,
        "enforce_eager": speculative.enforce_eager,
        "max_model_len": min(
            speculative.max_model_len or draft_spec.default_length or limit, model.max_model_len
        ),
        "async_scheduling": False,
        # To the draft, an image's tokens are like any others. That costs only its guesses.
        "language_model_only": True,
        # It takes a long prompt in chunks whatever the target does.
        "enable_chunked_prefill": True,
    }
    settings.add(own, "speculative_config")
    resolve(settings, load_plugins(), serving=args.serving)
    if dump := target.compilation_config.debug_dump_path:
        settings.override("debug_dump_path", str(Path(dump, "draft")), "speculative_config")
    draft = settings.build(EngineConfig)

    cache = target.cache_config
    if cache.kv_cache_memory_bytes is not None:
        return _split_bytes(target, draft, cache.kv_cache_memory_bytes)
    if cache.num_gpu_blocks_override is not None:
        return target, draft
    pool = int(_DRAFT_POOL_SHARE * _usable_bytes(target))
    if draft_spec.is_recurrent:
        pool = max(pool, least_bytes(_survey(draft).state, counts_blocks=True))
    else:
        # No type of the cache is wider than four bytes.
        tokens_each = settings["max_model_len"] + settings["block_size"]
        pool = min(pool, 4 * _cached_per_token(draft_spec) * tokens_each * settings["max_num_seqs"])
    return target, with_cache(draft, kv_cache_memory_bytes=pool)


def _split_bytes(target: EngineConfig, draft: EngineConfig, total: int) -> tuple[EngineConfig, EngineConfig]:
    """Each gets at least what it needs to start. Where the blocks are set, the bytes are only for slots."""
    counts_blocks = target.cache_config.num_gpu_blocks_override is None
    surveys = [_survey(draft), _survey(target)]
    for_draft, for_target = least = [least_bytes(each.state, counts_blocks) for each in surveys]
    if total < sum(least):
        raise ConfigError(
            f"kv_cache_memory_bytes={total} is too little for the model, which needs {for_target}, and its "
            f"draft model, which needs {for_draft}. Raise it to at least {sum(least)}."
        )
    tokens = min(surveys[0].context.max_model_len, _TYPICAL_TOKENS)
    shares = [each.state_bytes(tokens) for each in surveys] if counts_blocks else least
    if not all(shares):
        return target, draft
    pool = min(max(total * shares[0] // sum(shares), for_draft), total - for_target)
    return with_cache(target, kv_cache_memory_bytes=total - pool), with_cache(
        draft, kv_cache_memory_bytes=pool
    )


def with_cache(config: EngineConfig, **changes: float) -> EngineConfig:
    return dataclasses.replace(config, cache_config=dataclasses.replace(config.cache_config, **changes))  # type: ignore[arg-type]


def gpu_memory() -> tuple[int, int]:
    """Free bytes, and all bytes."""
    import torch

    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()


def _usable_bytes(config: EngineConfig) -> float:
    if config.device_config.device == "cuda":
        return config.cache_config.gpu_memory_utilization * gpu_memory()[1]
    return host_memory_available()


def _survey(config: EngineConfig) -> "Survey":
    from model_executor.loader.survey import survey  # Imports torch.

    shard = ShardConfig(size=config.parallel_config.tensor_parallel_size)  # The bytes are for each rank.
    return survey(dataclasses.replace(config.runner_config(), shard=shard))


def _cached_per_token(spec: ModelSpec) -> int:
    return 2 * len(spec.layers) * spec.num_kv_heads * spec.head_dim


def _require_same_vocabulary(target: Checkpoint, draft: Checkpoint) -> None:
    """Of the tokenizers. The embeddings may be padded to different sizes."""
    wanted, found = _vocabulary(target), _vocabulary(draft)
    if wanted and found and wanted != found:
        token, token_id = min(wanted.items() ^ found.items(), key=lambda entry: entry[::-1])
        raise ConfigError(
            f"the draft model {draft.name!r} must have the vocabulary of {target.name!r}, but only one of "
            f"them has {token!r} as the id {token_id}"
        )


def _vocabulary(checkpoint: Checkpoint) -> dict[str, int] | None:
    """Without added tokens, in which a base model and its chat version may well differ."""
    if (path := checkpoint.file("tokenizer.json")) is None:
        return checkpoint.read_json("vocab.json")
    try:
        return tokenizers.Tokenizer.from_file(str(path)).get_vocab(with_added_tokens=False)
    except Exception as error:  # The library raises nothing narrower.
        raise CheckpointError(f"cannot read {path} as a tokenizer: {error}") from error
