"""Which of the GGUF files in a folder or a repository a name means."""

import re
from collections.abc import Iterable

from model_executor.checkpoint.base import CheckpointError

_SHARD = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


def shards_of(filename: str) -> list[str]:
    """All files of its model, in order."""
    if not (found := _SHARD.search(filename)):
        return [filename]
    return [_SHARD.sub(f"-{index + 1:05}-of-{found[1]}", filename) for index in range(max(int(found[1]), 1))]


def models_among(filenames: Iterable[str], tag: str = "") -> list[str]:
    """The first file of each. A tag is the end of a name, such as Q4_K_M. Vision projectors do not count."""
    ending = re.compile(rf"(^|[-._/]){re.escape(tag)}\.gguf$" if tag else r"\.gguf$", re.IGNORECASE)
    found = {
        _SHARD.sub(r"-00001-of-\1", name)
        for name in filenames
        if ending.search(_SHARD.sub("", name)) and "mmproj" not in name.lower()
    }
    # Qwen publishes a model both whole and split.
    return sorted(name for name in found if not (_SHARD.search(name) and _SHARD.sub("", name) in found))


def advice(where: str, models: list[str]) -> str:
    shown = ", ".join(models[:30]) + ", and more" * (len(models) > 30)
    tag = re.split(r"[-./]", _SHARD.sub("", models[0])[: -len(".gguf")])[-1]
    example = f"{where}:{tag}" if len(models_among(models, tag)) == 1 else f"{where}/{models[0]}"
    return f"name one of its GGUF files, as in {example}. It has {shown}"


def choose(where: str, filenames: Iterable[str], tag: str) -> str:
    models = models_among(filenames)
    if len(found := models_among(models, tag)) == 1:
        return found[0]
    if not models:
        raise CheckpointError(f"{where!r} has no GGUF file")
    problem = f"{len(found) or 'no'} GGUF files" + f" for {tag}" * bool(tag)
    raise CheckpointError(f"{where!r} has {problem}; {advice(where, found or models)}")
