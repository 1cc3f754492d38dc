"""The steps to check. Each recomputes parts of a few fixed texts, so the reference need run only once."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from compiled_llm.verify.report import KINDS
from model_executor.config import RunnerConfig
from model_executor.step import Adapter, ScheduledSequence, Step

# Several, so that a sequence that reads another's block table gets other keys.
_TEXT_LENGTHS = (272, 112, 80, 48)
# Large enough for kernels to take their paths for many rows.
_LARGE_STEP = 256


@dataclass(frozen=True)
class Text:
    token_ids: list[int]
    block_ids: list[int]
    # The reference runs all texts as one step, in which this one starts here.
    first_row: int
    adapter: Adapter | None = None


class Chunk(NamedTuple):
    text: Text
    start: int
    length: int


@dataclass(frozen=True)
class Case:
    kind: str
    chunks: list[Chunk]

    @property
    def rows(self) -> list[int]:
        """The reference's row for each token of the step."""
        return [text.first_row + start + n for text, start, length in self.chunks for n in range(length)]

    def step(self) -> Step:
        sequences = []
        for index, (text, start, length) in enumerate(self.chunks):
            ids = text.token_ids[start : start + length]
            sequences.append(
                ScheduledSequence(index, start, ids, [text.block_ids], False, adapter=text.adapter)
            )
        return Step(sequences)


def make_texts(vocab_size: int, max_model_len: int, num_blocks: int, block_size: int) -> list[Text]:
    """Random tokens, in the first blocks of the pool. A small pool gets fewer and shorter texts."""
    lengths: list[int] = []
    counts: list[int] = []
    for wanted in _TEXT_LENGTHS:
        share = (num_blocks - sum(counts) + 1) // 2
        if length := min(wanted, max_model_len, share * block_size):
            lengths.append(length)
            counts.append(-(-length // block_size))
    rng = random.Random(0)
    blocks = rng.sample(range(sum(counts)), sum(counts))
    return [
        Text(rng.choices(range(vocab_size), k=length), [blocks.pop() for _ in range(count)], sum(lengths[:n]))
        for n, (length, count) in enumerate(zip(lengths, counts, strict=True))
    ]


def with_adapters(texts: Sequence[Text], max_loras: int) -> list[Text]:
    """Every other text gets one, so that steps mix rows of different adapters and of none."""
    return [
        text if index % 2 else replace(text, adapter=Adapter("verify", str(index // 2 % max_loras)))
        for index, text in enumerate(texts)
    ]


def make_cases(config: RunnerConfig, texts: Sequence[Text]) -> Iterator[Case]:
    """Every kind of step at every size, as far as the engine's limits allow it."""
    rng = random.Random(0)
    for size in _sizes(config):
        for kind in KINDS:
            decodes = {"prefill": 0, "decode": size, "mixed": min(size // 2, config.max_num_seqs // 2)}[kind]
            prompts = _prompt_chunks(texts, size - decodes, rng, continued=kind == "mixed")
            chunks = _decode_chunks(texts, decodes, prompts, rng) + prompts
            has_prompt = any(chunk.length > 1 for chunk in chunks)
            is_of_kind = {"prefill": has_prompt, "decode": True, "mixed": has_prompt and decodes}[kind]
            if is_of_kind and len(chunks) <= config.max_num_seqs:
                yield Case(kind, chunks)


def _sizes(config: RunnerConfig) -> list[int]:
    """Both sides of each size at which other code takes over."""
    compilation, budget = config.compilation, config.max_num_batched_tokens
    buckets = compilation.cudagraph_capture_sizes or []
    ends = [*compilation.static_sizes(), *(compilation.compile_ranges_endpoints or ())]
    edges = {1, 2, config.max_num_seqs, *buckets, *ends}
    return sorted({min(size, budget) for size in (*edges, *(edge + 1 for edge in edges), _LARGE_STEP)})


def _prompt_chunks(texts: Sequence[Text], tokens: int, rng: random.Random, continued: bool) -> list[Chunk]:
    longest = max(len(text.token_ids) for text in texts)
    chunks = []
    for done in range(0, tokens, longest):
        length = min(tokens - done, longest)
        text = rng.choice([text for text in texts if len(text.token_ids) >= length])
        chunks.append(Chunk(text, rng.randint(0, len(text.token_ids) - length) if continued else 0, length))
    return chunks


def _decode_chunks(
    texts: Sequence[Text], count: int, prompts: Sequence[Chunk], rng: random.Random
) -> list[Chunk]:
    """Tokens repeat only if there are too few, as a second write of a slot would hide a missing one."""
    taken = set(Case("prefill", list(prompts)).rows)
    tokens = [Chunk(text, position, 1) for text in texts for position in range(len(text.token_ids))]
    rng.shuffle(tokens)
    tokens.sort(key=lambda chunk: chunk.text.first_row + chunk.start in taken)
    return [tokens[index % len(tokens)] for index in range(count)]
