"""The steps to check. Each recomputes parts of a few fixed texts, so the reference need run only once."""

import random
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from compiled_llm.verify.report import KINDS
from kv.specs import FROM_ROW_BEFORE, FROM_ZERO, PoolSize, StateSlots
from model_executor.config import RunnerConfig
from model_executor.step import Adapter, ScheduledSequence, Step

# Several, so that a sequence that reads another's block table gets other keys.
_TEXT_LENGTHS = (272, 112, 80, 48)
# Large enough for kernels to take their paths for many rows.
_LARGE_STEP = 256
# Of recurrent state: half hold snapshots of the texts, and steps write to the others.
_MOST_SLOTS = 12


@dataclass(frozen=True)
class Text:
    token_ids: list[int]
    block_tables: list[list[int]]
    # The reference runs all texts as one step, in which this one starts here.
    first_row: int
    # For a recurrent model: the slot to read at each position where a step can start.
    snapshots: dict[int, int] | None = None
    # The slots that steps write to, which all texts have in common.
    scratch: range = range(0)
    adapter: Adapter | None = None

    def starts(self, length: int) -> Sequence[int]:
        """Those of a chunk of this length."""
        every = range(len(self.token_ids) - length + 1)
        return every if self.snapshots is None else [start for start in self.snapshots if start in every]


class Chunk(NamedTuple):
    text: Text
    start: int
    length: int
    # In place of those that its case would give it.
    slots: StateSlots | None = None


@dataclass(frozen=True)
class Case:
    kind: str
    chunks: list[Chunk]

    @property
    def rows(self) -> list[int]:
        """The reference's row for each token of the step."""
        return [text.first_row + start + n for text, start, length, _ in self.chunks for n in range(length)]

    def step(self) -> Step:
        """Its last sequences leave their recurrent state in a slot each."""
        sequences = []
        for index, (text, start, length, slots) in enumerate(self.chunks):
            ids = text.token_ids[start : start + length]
            sequences.append(
                ScheduledSequence(index, start, ids, text.block_tables, False, adapter=text.adapter)
            )
            if text.snapshots is not None:
                written = text.scratch[len(self.chunks) - 1 - index :]
                sequences[-1].slots = slots or StateSlots(
                    text.snapshots[start], written[0] if written else -1
                )
        return Step(sequences)

    def sequels(self) -> list["Case"]:
        """Steps that go on from the recurrent state that was written, and so show whether it is right.

        The first overwrites its slots, as a decode step does. The second has a drafted row.
        """
        written = zip(reversed(self.chunks), self.chunks[0].text.scratch, strict=False)
        first = [
            Chunk(text, start + length, 1, StateSlots(slot, slot))
            for (text, start, length, _), slot in written
            if start + length + 2 < len(text.token_ids)
        ]
        if not first:
            return []
        second = [chunk._replace(start=chunk.start + 1) for chunk in first]
        if len(self.chunks) > 1:
            drafted = Chunk(second[0].text, second[0].start + 1, 1, StateSlots(FROM_ROW_BEFORE, -1))
            second = [second[0], drafted, *second[2:]]
        return [Case("decode", first), Case("decode", second)]


def make_texts(vocab_size: int, max_model_len: int, pools: Sequence[PoolSize]) -> list[Text]:
    """Random tokens, in the first blocks of each pool. Small pools get fewer and shorter texts."""
    paged = [pool for pool in pools if pool.block_size]
    most_blocks = min((pool.num_blocks // len(pool.reaches) for pool in paged), default=sys.maxsize)
    block_size = next((pool.block_size for pool in pools if pool.block_size), 1)
    lengths: list[int] = []
    counts: list[int] = []
    for wanted in _TEXT_LENGTHS:
        share = (most_blocks - sum(counts) + 1) // 2
        if length := min(wanted, max_model_len, share * block_size):
            lengths.append(length)
            counts.append(-(-length // block_size))
    rng, total = random.Random(0), sum(counts)
    blocks, texts = rng.sample(range(total), total), []
    firsts = [table * total for pool in paged for table in range(len(pool.reaches))]
    for number, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        token_ids, own = rng.choices(range(vocab_size), k=length), [blocks.pop() for _ in range(count)]
        texts.append(Text(token_ids, [[first + at for at in own] for first in firsts], sum(lengths[:number])))
    if len(paged) == len(pools):
        return texts

    slots = min(pools[-1].num_blocks, _MOST_SLOTS)
    for number, text in enumerate(texts):
        snapshots = range(number, slots // 2, len(texts))
        positions = {
            len(text.token_ids) * nth // (len(snapshots) + 1): at for nth, at in enumerate(snapshots, 1)
        }
        texts[number] = replace(text, snapshots={**positions, 0: FROM_ZERO}, scratch=range(slots // 2, slots))
    return texts


def make_whole_texts(vocab_size: int, max_model_len: int) -> list[Text]:
    """For an encoder, which cannot run a part of a text. Their lengths can add up to any size of step."""
    rng, lengths = random.Random(0), [1 << bit for bit in range(min(max_model_len, _LARGE_STEP).bit_length())]
    return [Text(rng.choices(range(vocab_size), k=length), [], length - 1) for length in lengths]


def make_whole_cases(config: RunnerConfig, texts: Sequence[Text]) -> Iterator[Case]:
    for size in _sizes(config):
        chunks, left = [], size
        for text in reversed(texts):
            count, left = divmod(left, len(text.token_ids))
            chunks += [Chunk(text, 0, len(text.token_ids))] * count
        if size > 1 and len(chunks) <= config.max_num_seqs:
            yield Case("prefill", chunks)
        if size <= config.max_num_seqs:  # Texts of one token each take the graphs for decoding.
            yield Case("decode", [Chunk(texts[0], 0, 1)] * size)


def blocks_per_table(texts: Sequence[Text]) -> int:
    return max(sum(len(table) for text in texts for table in text.block_tables[:1]), 1)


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
        chunks.append(Chunk(text, rng.choice(text.starts(length)) if continued else 0, length))
    return chunks


def _decode_chunks(
    texts: Sequence[Text], count: int, prompts: Sequence[Chunk], rng: random.Random
) -> list[Chunk]:
    """Tokens repeat only if there are too few, as a second write of a slot would hide a missing one."""
    taken = set(Case("prefill", list(prompts)).rows)
    tokens = [Chunk(text, position, 1) for text in texts for position in text.starts(1)]
    rng.shuffle(tokens)
    tokens.sort(key=lambda chunk: chunk.text.first_row + chunk.start in taken)
    return [tokens[index % len(tokens)] for index in range(count)]
