"""Real models over the tiers under the prefix cache."""

import os
import random
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from compiled_llm import SamplingParams
from model_executor.transfer import startup
from model_executor.transfer.blocks import DeviceBlocks
from model_executor.transfer.commands import BeginTransfers
from tests.support import adapters, engines, oracle, zoo
from tests.support.checkpoints import edited_copy, save_tiny
from tests.support.marks import slow
from tests.support.servers import ROOT
from tests.support.stand_ins import cuda_streams
from tests.support.tiers import answer, replay, settle

(PROMPT,) = oracle.random_prompts([100])


def start(model, folder, level=0, **options):
    defaults = {"optimization_level": level, "kv_offloading_dir": folder, "skip_tokenizer_init": True}
    return engines.start(model, **defaults | options)


def files_in(folder):
    return sorted(Path(folder).glob(f"*/{'?' * 64}"))


def cached(model, folder, **options):
    with start(model, folder, **options) as llm:
        return answer(llm, PROMPT).cached


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return zoo.checkpoints(tmp_path_factory)


@pytest.mark.compiles
@pytest.mark.parametrize("options", [{}, slow({"dtype": "auto"}), slow({"kv_cache_dtype": "int8"})], ids=str)
def test_a_restart_gives_the_same_bits_under_other_batch_limits(tiny_llama, tmp_path, options):
    with start(tiny_llama, tmp_path, 2, **options) as llm:
        first = answer(llm, PROMPT)
    with start(tiny_llama, tmp_path, 2, max_num_seqs=3, num_gpu_blocks_override=20, **options) as llm:
        answer(llm, PROMPT[::-1])  # so that it gets other blocks
        assert answer(llm, PROMPT) == first._replace(cached=96) != first
    modes = {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes == {0o700, 0o600}


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("lfm2", {}),
        slow("gemma3_text", {}),
        slow("deepseek_v3", {}),
        slow("mamba2", {}),
        slow("qwen3_5_text", {"tensor_parallel_size": 2}),
        slow("llama", {"pipeline_parallel_size": 2}),
        slow("lfm2", {"pipeline_parallel_size": 2}),
    ],
    ids=str,
)
def test_each_kind_of_state_comes_back(saved, tmp_path, model_type, options):
    results = []
    for _ in range(2):
        with zoo.start(saved(model_type), kv_offloading_dir=tmp_path, max_logprobs=-1, **options) as llm:
            results += adapters.generate(llm, [PROMPT], None)
    assert [each.cached_tokens for each in results] == [0, 96]
    oracle.assert_float32_promise(saved(model_type), results)


def test_a_draft_model_computes_its_own_blocks(tiny_llama, tmp_path):
    with start(tiny_llama, tmp_path) as llm:
        first = answer(llm, PROMPT)
    before = files_in(tmp_path)
    with start(tiny_llama, tmp_path, speculative_config={"model": tiny_llama}) as llm:
        again = answer(llm, PROMPT)
    assert (again.cached, again.tokens, files_in(tmp_path)) == (96, first.tokens, before)


def test_the_key_covers_what_shapes_a_block_and_nothing_else(tiny_llama, tmp_path):
    folder = tmp_path / "blocks"
    assert cached(tiny_llama, folder) == 0
    assert cached(edited_copy(tiny_llama, tmp_path / "moved"), folder, max_num_batched_tokens=40) == 96
    assert cached(save_tiny(tmp_path / "other", seed=1), folder) == 0
    for options in (
        {"kv_cache_dtype": "float16"},
        {"kv_cache_dtype": "bfloat16"},
        {"hf_overrides": {"rms_norm_eps": 0.1}},
        {"quantization": "int8"},
    ):
        assert cached(tiny_llama, folder, **options) == 0


@pytest.mark.parametrize("tier", ["folder", "host"])
def test_blocks_follow_the_weights_through_updates_and_sleep(tiny_llama, tmp_path, tier):
    name = "model.layers.0.self_attn.v_proj.weight"
    old = load_file(f"{tiny_llama}/model.safetensors")[name]
    options = {"kv_offloading_size": 0.01, "num_gpu_blocks_override": 8}
    with start(tiny_llama, tmp_path if tier == "folder" else None, **options) as llm:
        first = answer(llm, PROMPT)
        llm.update_weights({name: old.flip(0)})
        updated = answer(llm, PROMPT)
        assert updated.cached == 0 and updated.logprobs != first.logprobs
        llm.update_weights({name: old})
        answer(llm, PROMPT[::-1])
        llm.sleep()
        llm.wake_up()
        settle(llm)
        again = answer(llm, PROMPT)
        assert (again.cached, again.tokens) == (96 if tier == "folder" else 0, first.tokens)
        with pytest.raises(ValueError, match="shape"):
            llm.update_weights({name: old[1:]})
        for prompt in oracle.random_prompts([100, 100], seed=5) * 2:
            last = answer(llm, prompt)
            settle(llm)
        assert last.cached == 96


@pytest.mark.parametrize("is_declared", [False, True])
def test_a_buffer_that_steps_write_is_declared_or_warned_of(tiny_llama, tmp_path, caplog, is_declared):
    with start(tiny_llama, tmp_path) as llm:
        model = engines.runner_of(llm).model
        model.counts = torch.nn.Buffer(torch.zeros(4), persistent=False)
        model.written_by_steps = ("counts",) * is_declared
        llm.reload_weights()
        before = llm.control(BeginTransfers())
        answer(llm, PROMPT)
        assert "written_by_steps" not in caplog.text
        model.counts += 1
        for prompt in oracle.random_prompts([40] * 8):
            answer(llm, prompt, max_tokens=1)
        assert caplog.text.count("buffer counts changes") == (not is_declared)
        llm.reload_weights()
        assert (llm.control(BeginTransfers()) == before) == is_declared


def test_an_adapter_counts_by_its_content(tiny_llama, tmp_path, caplog):
    one, same, other = (
        adapters.save_adapter(tiny_llama, tmp_path / name, seed, target_modules=["v_proj"])
        for name, seed in (("one", 0), ("same", 0), ("other", 1))
    )
    endpoint = f"ipc://{tmp_path}/replay"
    events = {
        "enable_kv_cache_events": True,
        "endpoint": f"ipc://{tmp_path}/pub",
        "replay_endpoint": endpoint,
    }
    for lora, expected in ((one, 0), (same, 96), (other, 0), (None, 0)):
        with start(tiny_llama, tmp_path / "blocks", enable_lora=True, kv_events_config=events) as llm:
            assert answer(llm, PROMPT, lora).cached == expected
            assert replay(endpoint, 1).popitem()[1].events[0].lora_name == (lora and lora.name)
    assert "written_by_steps" not in caplog.text


def test_a_damaged_or_foreign_file_is_a_miss_and_is_replaced(tiny_llama, tmp_path, caplog):
    def flip(path):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)

    def replaced_by(make):
        return lambda path: (path.unlink(), make(path))

    damages = [
        flip,
        lambda path: os.truncate(path, 1000),
        lambda path: os.truncate(path, 1 << 40),
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
        lambda path: path.write_bytes(next(each for each in files_in(tmp_path) if each != path).read_bytes()),
        replaced_by(os.mkfifo),
        replaced_by(lambda path: path.symlink_to(__file__)),
    ]
    with start(tiny_llama, tmp_path) as llm:
        first = answer(llm, PROMPT, max_tokens=1)
        for number, damage in enumerate(damages):
            settle(llm)
            files = files_in(tmp_path)
            assert len(files) == 6
            damage(files[number % 6])
            llm.reset_prefix_cache()
            again = answer(llm, PROMPT, max_tokens=1)
            assert again.cached < 96 and again.tokens == first.tokens
            torch.testing.assert_close(again.logprobs, first.logprobs, rtol=0, atol=1e-4)
    assert cached(tiny_llama, tmp_path) == 96 and caplog.text.count("has damaged blocks") == 1


def test_the_copies_of_a_gpu_wait_for_its_steps(tiny_llama, monkeypatch):
    streams = cuda_streams.install(monkeypatch)
    monkeypatch.setattr(DeviceBlocks, "batch_bytes", 50_000)
    monkeypatch.setattr(startup, "HostBlocks", lambda *parts: DeviceBlocks(*parts, torch.device("cpu")))
    prompts = oracle.random_prompts([100, 90, 70])
    with start(
        tiny_llama, None, kv_offloading_size=0.01, num_gpu_blocks_override=8, async_scheduling=True
    ) as llm:
        streams.guard(engines.runner_of(llm).caches)
        oracle.generate(llm, prompts)
        settle(llm)
        results = [oracle.generate(llm, [prompt])[0] for prompt in prompts]
    assert [each.cached_tokens for each in results] == [96, 80, 64] and not streams.faults
    oracle.assert_float32_promise(tiny_llama, results)


_WRITER = """
import itertools, sys
from tests.end_to_end.test_tiers import answer, prompt_number, start
with start(sys.argv[1], sys.argv[2], 2, kv_offloading_dir_size=2**-8) as llm:
    for number in itertools.count(int(sys.argv[3])):
        print(number, flush=True)
        answer(llm, prompt_number(number), max_tokens=1)
"""


def prompt_number(number):
    return oracle.random_prompts([200], seed=number)[0]


@pytest.mark.slow
def test_killing_writers_at_random_points_changes_no_answer(tiny_llama, tmp_path):
    rng, hits = random.Random(0), 0
    with (
        start(tiny_llama, None, 2) as plain,
        start(tiny_llama, tmp_path, 2, kv_offloading_dir_size=2**-8) as reader,
    ):
        for round_number in range(8):
            command = [sys.executable, "-c", _WRITER, tiny_llama, tmp_path, str(1000 * round_number)]
            with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as writer:
                begun = [writer.stdout.readline() for _ in range(8)]
                time.sleep(rng.random() * 0.05)
                writer.send_signal(signal.SIGKILL)
                begun += writer.stdout
            assert sum(path.stat().st_size for path in files_in(tmp_path)) <= 2**22
            for prompt in map(prompt_number, map(int, begun[-5:])):
                actual = answer(reader, prompt)
                assert actual._replace(cached=0) == answer(plain, prompt)
                hits += actual.cached > 0
    assert hits


@pytest.mark.slow
def test_a_program_with_ranks_that_just_ends_has_stored_its_blocks(tiny_llama, tmp_path):
    script = (
        "import sys; from tests.end_to_end.test_tiers import *; "
        "llm = start(*sys.argv[1:], tensor_parallel_size=2); answer(llm, PROMPT)"
    )
    subprocess.run([sys.executable, "-c", script, tiny_llama, tmp_path], cwd=ROOT, check=True)
    assert len(files_in(tmp_path)) == 2 * 6
    assert cached(tiny_llama, tmp_path) == 0


def test_split_prefill_and_decode_give_one_engines_samples(tiny_llama, tmp_path):
    params = SamplingParams(temperature=1, seed=3, n=2, max_tokens=20, ignore_eos=True)

    def run(role, params):
        extra = {"shared_storage_path": str(tmp_path)}
        config = {
            "kv_connector": "SharedStorageConnector",
            "kv_role": role,
            "kv_connector_extra_config": extra,
        }
        with start(tiny_llama, None, kv_transfer_config=role and config) as llm:
            (output,) = llm.generate({"prompt_token_ids": PROMPT}, params)
        return output.num_cached_tokens, [each.token_ids for each in output.outputs]

    run("kv_producer", SamplingParams(max_tokens=1))
    assert run("kv_consumer", params) == (96, run(None, params)[1])
