"""The real mover under a FakeRunner, and a subscriber that decodes events as vLLM's clients do."""

import contextlib
import pickle
from collections import namedtuple

import msgspec
import zmq

from compiled_llm import SamplingParams
from model_executor.transfer.blocks import Blocks
from model_executor.transfer.memory import MemoryConnector
from model_executor.transfer.mover import Mover
from model_executor.transfer.startup import opening_tiers
from tests.support.fake_runner import FakeRunner

Answer = namedtuple("Answer", "cached tokens logprobs")


def answer(llm, prompt, lora=None, max_tokens=4):
    params = SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=5, ignore_eos=True)
    (output,) = llm.generate({"prompt_token_ids": prompt}, params, lora_request=lora, use_tqdm=False)
    logprobs = [each.logprob for row in output.outputs[0].logprobs for each in row.values()]
    return Answer(output.num_cached_tokens, output.outputs[0].token_ids, logprobs)


def settle(llm):
    """Blocks are stored in the background, and a lookup misses those that are still on their way."""
    llm.engine._links._blocks.finish_stores()


class _FakeBlocks(Blocks):
    batch_bytes = 1 << 15

    def __init__(self, runner):
        self._runner, self.sizes = runner, [800 * runner.block_size] * len(runner.pools)

    def read(self, pool, block_ids, after, spare):
        offsets, memory = range(self._runner.block_size), self._runner.memory
        blocks = ([memory.get((pool, block_id, offset)) for offset in offsets] for block_id in block_ids)
        return [bytearray(pickle.dumps(block).ljust(self.sizes[pool] + spare)) for block in blocks]

    def write(self, pool, block_ids, records, after):
        for block_id, record in zip(block_ids, records, strict=True):
            for offset, value in enumerate(pickle.loads(record)):
                self._runner.memory[pool, block_id, offset] = value


class TieredRunner(FakeRunner):
    """Its reads fail an assertion if a block holds anything but what its own sequence would have written."""

    @classmethod
    def over(cls, runner, config):
        runner.__class__, runner.mover = cls, None
        with opening_tiers(config.runner_config()) as tiers:
            host = tiers[0].connector if config.cache_config.kv_offloading_size else None
            if tiers:
                runner.mover = Mover(tiers, host, _FakeBlocks(runner), lambda: b"fake", bytes(6))
        return runner

    def control(self, command):
        with self.mover.standing_back() if self.mover and command.ends_requests else contextlib.nullcontext():
            return command.run(self)

    def close(self):
        if self.mover:
            self.mover.close()


class ScriptedConnector(MemoryConnector):
    """Calls its `hook` with the name of each method, before that runs."""

    def __init__(self, config, rank):
        super().__init__(1 << 30)
        self.hook = lambda name: None

    def contains(self, keys):
        self.hook("contains")
        return [record is not None for record in MemoryConnector.load(self, keys)]

    def load(self, keys, size):
        self.hook("load")
        return super().load(keys)

    def store(self, records):
        self.hook("store")
        super().store(records)


SCRIPTED = {"kv_connector": "ScriptedConnector", "kv_connector_module_path": __name__, "kv_role": "kv_both"}


class _Event(msgspec.Struct, tag=True, forbid_unknown_fields=True):
    pass


class BlockStored(_Event):
    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None
    medium: str | None
    lora_name: str | None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None


class BlockRemoved(_Event):
    block_hashes: list[int]
    medium: str | None
    group_idx: int | None = None


class AllBlocksCleared(_Event):
    pass


class Batch(msgspec.Struct, array_like=True):
    ts: float
    events: list[BlockStored | BlockRemoved | AllBlocksCleared]
    data_parallel_rank: int | None = None


def replay(endpoint, first=0, topic=b""):
    """The batches from this number on, by number."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.rcvtimeo, socket.linger = 30_000, 0
        socket.connect(endpoint)
        socket.send_multipart([b"", first.to_bytes(8)])
        batches = {}
        while (frames := socket.recv_multipart())[3]:
            assert frames[:2] == [b"", topic]
            batches[int.from_bytes(frames[2])] = msgspec.msgpack.decode(frames[3], type=Batch)
        assert frames == [b"", b"", b"\xff" * 8, b""]
    return batches


def rebuild(batches):
    """By medium, group and hash: each cached block's tokens, and its parent's hash."""
    blocks = {}
    for event in (event for batch in batches for event in batch.events):
        if isinstance(event, AllBlocksCleared):
            blocks.clear()
            continue
        for index, hashed in enumerate(event.block_hashes):
            key = event.medium, event.group_idx, hashed
            if isinstance(event, BlockRemoved):
                del blocks[key]
            else:
                assert key not in blocks
                tokens = event.token_ids[index * event.block_size :][: event.block_size]
                blocks[key] = tokens, [event.parent_block_hash, *event.block_hashes][index]
    return blocks
