"""Packed weights in the compile cache. An engine that packs for itself is the oracle, to the last bit."""

import errno
import logging
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from compilation.cache.entry import file_checksum
from compilation.cache.store import CompileCache
from compilation.config import CompilationConfig
from compilation.ops.bfloat import spilled_panels
from compiled_llm.cli.main import main
from model_executor.formats import registry as formats
from model_executor.loader import build, cached
from model_executor.loader.memory import Image
from model_executor.models import registry
from model_executor.platforms import file_systems
from tests.support import adapters, engines, oracle, ranks, toy_plain
from tests.support.checkpoints import edited_copy, save_tiny
from tests.support.engines import runner_of
from tests.support.gguf_files import SIZES, save_gguf
from tests.support.marks import slow
from tests.support.packed_checkpoints import awq, converted, gptq
from tests.support.pooling import save_pooling
from tests.support.vision import save_vision

pytestmark = pytest.mark.compiles

PROMPTS = oracle.random_prompts([3, 20])


class Bench:
    """A model and a cache of their own. Its engines run the CPU kernels, and trace nothing."""

    def __init__(self, model, root):
        self.model, self.root = model, root

    def start(self, store_weights="map", compilation=None, **options):
        compilation = {
            "mode": 0,
            "cudagraph_mode": "NONE",
            "cache_dir": str(self.root),
            **(compilation or {}),
        }
        return engines.start(str(self.model), compilation, store_weights=store_weights, **options)

    def run(self, *arguments, **options):
        """The log-probabilities, and whether the weights came from the cache."""
        with self.start(*arguments, **options) as llm:
            return scores(llm), llm.compile_report().weights_cache_hit

    def entries(self):
        return list(self.root.glob("weights-*"))

    @property
    def file(self):
        (entry,) = self.entries()
        return entry / "weights.bin"


def scores(llm):
    llm.reset_prefix_cache()
    return torch.cat([result.logprobs for result in oracle.generate(llm, PROMPTS, 2)]).tolist()


def file_behind(llm):
    address = runner_of(llm).model.lm_head.matrix.weight.data_ptr()
    for mapping in psutil.Process().memory_maps(grouped=False):
        low, high = (int(end, 16) for end in mapping.addr.split("-"))
        if low <= address < high:
            return Path(mapping.path) if mapping.path.startswith("/") else None
    raise AssertionError("the weights are not mapped at all")


@pytest.fixture(scope="module")
def expected(tiny_llama, cache_root):
    return Bench(tiny_llama, cache_root).run("never")[0]


@pytest.fixture
def bench(tiny_llama, expected, cache_root, tmp_path):
    for kind in ("kernels", "launcher", "tokenizer"):
        for entry in cache_root.glob(f"{kind}-{'?' * 32}"):
            shutil.copytree(entry, tmp_path / "cache" / entry.name, copy_function=os.link)
    return Bench(shutil.copytree(tiny_llama, tmp_path / "model"), tmp_path / "cache")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return Path(save_tiny(tmp_path_factory.mktemp("trained"), seed=1))


@pytest.fixture(scope="module")
def expected_trained(trained, cache_root):
    return Bench(trained, cache_root).run("never")[0]


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("model_executor"), "propagate", True)
    return caplog


def test_engines_map_one_file_and_a_later_one_reads_no_tensor(bench, expected, monkeypatch, capsys):
    with bench.start() as first:
        monkeypatch.setattr(build, "_write_weights", None)
        with bench.start(max_model_len=64) as second, bench.start("copy") as third:
            assert [file_behind(llm) for llm in (first, second, third)] == [bench.file, bench.file, None]
            assert [llm.compile_report().weights_cache_hit for llm in (first, second)] == [False, True]
            assert main(["cache", "list", "--cache-dir", str(bench.root)]) == 0
            assert "LlamaForCausalLM, as in its checkpoint" in capsys.readouterr().out
            assert main(["cache", "clear", "--cache-dir", str(bench.root)]) == 0 and not bench.entries()
            assert [scores(llm) for llm in (first, second, third)] == [expected] * 3


@pytest.mark.parametrize(
    ("loses", "nodes", "is_mapped"), [(False, 1, True), (True, 1, False), (False, 2, False)]
)
def test_auto_maps_only_what_is_as_fast_mapped(bench, expected, monkeypatch, loses, nodes, is_mapped):
    assert bench.run("auto") == (expected, False) and not bench.entries()
    monkeypatch.setattr(cached, "_LEAST_STORED_BYTES", 1)
    monkeypatch.setattr(cached, "mapping_loses_huge_pages", lambda _: loses)
    monkeypatch.setattr(cached.numa, "count_nodes", lambda: nodes)
    for is_hit in (False, True):
        with bench.start("auto") as llm:
            assert (scores(llm), llm.compile_report().weights_cache_hit) == (expected, is_hit)
            assert file_behind(llm) == (bench.file if is_mapped else None)


@pytest.mark.parametrize(("kind", "is_mapped"), [("ext4", True), ("nfs4", False), ("fuse.s3fs", False)])
def test_auto_maps_no_file_that_another_machine_can_delete(
    bench, expected, monkeypatch, tmp_path, kind, is_mapped
):
    device, mounts = tmp_path.stat().st_dev, tmp_path / "mountinfo"
    ours = f"31 20 {os.major(device)}:{os.minor(device)} / /home rw shared:1 - {kind} source rw"
    mounts.write_text(f"20 1 999:9 / /nfs rw - nfs host:/ rw\n{ours}\n")
    monkeypatch.setattr(file_systems, "_MOUNTS", mounts)
    monkeypatch.setattr(cached, "_LEAST_STORED_BYTES", 1)
    monkeypatch.setattr(cached, "mapping_loses_huge_pages", lambda _: False)
    monkeypatch.setattr(cached.numa, "count_nodes", lambda: 1)
    for _ in range(2):
        with bench.start("auto") as llm:
            assert (scores(llm), file_behind(llm)) == (expected, bench.file if is_mapped else None)


def test_a_buffer_that_the_checkpoint_lacks_keeps_this_starts_value(
    tiny_llama, cache_root, tmp_path, monkeypatch
):
    monkeypatch.setitem(registry._MODELS, "Sized", f"{toy_plain.__name__}:Sized")
    model = edited_copy(tiny_llama, tmp_path, lambda config: config | {"architectures": ["Sized"]})
    bench = Bench(model, cache_root)
    bench.run(max_model_len=32)
    assert bench.run(max_model_len=64) == (bench.run("never", max_model_len=64)[0], True)


def test_a_model_that_is_built_again_untied_is_stored_once(bench, tmp_path):
    bench.run()
    size = bench.file.stat().st_size
    shutil.rmtree(bench.file.parent)
    model = edited_copy(bench.model, tmp_path / "tied", lambda config: config | {"tie_word_embeddings": True})
    with bench.start() as plain, Bench(model, bench.root).start() as rebuilt:
        assert scores(plain) == scores(rebuilt) and file_behind(rebuilt).stat().st_size == size
        heads = [runner_of(llm).model.lm_head.matrix.weight for llm in (plain, rebuilt)]
        assert heads[0].data_ptr() % (2 << 20) == heads[1].data_ptr() % (2 << 20), (
            "other tensors lie before it"
        )


def flip_a_bit(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(1000)
        (byte,) = file.read(1)
        file.seek(1000)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: os.truncate(file, 4096),
        flip_a_bit,
        lambda file: file.with_name("rest.safetensors").unlink(),
    ],
    ids=["truncated", "one bit", "incomplete"],
)
def test_damage_costs_a_warning_and_one_packing(bench, expected, log, damage):
    bench.run()
    bench.file.chmod(0o600)
    damage(bench.file)
    assert [bench.run(), bench.run()] == [(expected, False), (expected, True)]
    assert "fails its checksum" in log.text


def test_a_checkpoint_replaced_at_the_same_path_misses(bench, trained, expected, expected_trained):
    weights = bench.model / "model.safetensors"
    before = weights.stat()
    assert bench.run() == (expected, False)
    weights.write_bytes((trained / weights.name).read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (weights.stat().st_size, weights.stat().st_ino) == (before.st_size, before.st_ino)
    assert bench.run() == (expected_trained, False)


def test_a_checkpoint_replaced_while_it_is_read_is_not_stored(bench, trained, log, monkeypatch):
    def replace_and_write(*arguments, write=build._write_weights):
        os.replace(shutil.copy(trained / "model.safetensors", bench.model / "new"), weights)
        write(*arguments)

    weights = bench.model / "model.safetensors"
    monkeypatch.setattr(build, "_write_weights", replace_and_write)
    bench.run()
    assert not bench.entries() and "changed while it was read" in log.text


def test_of_engines_that_race_one_packs(bench, expected, monkeypatch):
    def lock_together(place, locked=cached.Place.locked):
        if place.entry.kind == "weights":
            both_have_missed.wait(60)
        return locked(place)

    both_have_missed = threading.Barrier(2)
    monkeypatch.setattr(cached.Place, "locked", lock_together)
    with ThreadPoolExecutor() as pool:
        starts = [pool.submit(bench.start) for _ in range(2)]
    with starts[0].result() as one, starts[1].result() as other:
        assert {llm.compile_report().weights_cache_hit for llm in (one, other)} == {False, True}
        assert (
            scores(one) == scores(other) == expected and file_behind(one) == file_behind(other) == bench.file
        )


def test_a_read_only_cache_hits_after_it_and_the_checkpoint_have_moved(
    bench, trained, expected, expected_trained, tmp_path, log, monkeypatch
):
    def read_only(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    bench.run()
    moved = Bench(
        *(shutil.copytree(each, tmp_path / "image" / each.name) for each in (bench.model, bench.root))
    )
    shutil.rmtree(bench.root), shutil.rmtree(bench.model)
    for name in ("os.utime", "os.mkdir", "pathlib.Path.chmod", "filelock.FileLock.acquire"):
        monkeypatch.setattr(name, read_only)  # root ignores permission bits
    assert moved.run() == (expected, True) and "not stored" not in log.text
    assert Bench(trained, moved.root).run() == (expected_trained, False) and "Read-only" in log.text


@pytest.mark.parametrize("reason", ["cache_max_bytes", "free disk space", "No space left"])
def test_without_room_the_weights_are_packed_and_nothing_is_left(bench, expected, log, monkeypatch, reason):
    def fill_the_disk(_, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    if reason == "free disk space":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: psutil.disk_usage("/")._replace(free=3 << 20))
    monkeypatch.setattr(Image, "write", fill_the_disk)
    others = set(bench.root.glob("*-*"))
    limit = {"cache_max_bytes": 1 << 20} if reason == "cache_max_bytes" else {}
    assert bench.run(compilation=limit) == (expected, False)
    assert reason in log.text and set(bench.root.glob("*-*")) == others


def test_new_weights_push_out_old_weights_and_no_code(bench, trained):
    bench.run()
    (old,), cache = bench.entries(), CompileCache(CompilationConfig(cache_dir=str(bench.root)))
    code = set(bench.root.glob("kernels-*"))
    limit = sum(entry.size() for entry in cache.entries()) + (1 << 20)
    Bench(trained, bench.root).run(compilation={"cache_max_bytes": limit})
    assert bench.file.parent != old and set(bench.root.glob("kernels-*")) == code


def test_the_file_is_no_more_readable_than_the_checkpoint(bench, monkeypatch):
    def modes():
        bench.run()
        assert not bench.file.stat().st_mode & 0o222, "a mapped file must not be written to"
        return {path.stat().st_mode & 0o777 | 0o200 for path in bench.file.parent.iterdir()}

    weights = bench.model / "model.safetensors"
    weights.chmod(0o644)
    bench.model.chmod(0o700)
    assert modes() == {0o600}
    shutil.rmtree(bench.file.parent)
    monkeypatch.setattr(Path, "parents", ())  # pytest's folders are private
    assert modes() == {0o644}
    weights.chmod(0o640)
    assert modes() == {0o600}


def test_no_change_to_an_engine_reaches_the_file_or_another_engine(
    bench, trained, expected, expected_trained
):
    bench.run()
    before, new = file_checksum(bench.file), load_file(trained / "model.safetensors")
    norm = {"model.norm.weight": load_file(bench.model / "model.safetensors")["model.norm.weight"]}
    changes = [
        (lambda llm: llm.update_weights(new), expected_trained),
        (lambda llm: llm.update_weights(norm), expected),
        (lambda llm: llm.reload_weights(str(trained)), expected_trained),
        (lambda llm: (llm.sleep(2), llm.wake_up()), expected),
        (lambda llm: (llm.sleep(2), llm.update_weights(new), llm.wake_up()), expected_trained),
    ]
    with bench.start() as bystander:
        for change, result in changes:
            with bench.start() as llm:
                llm.sleep(1), llm.wake_up()
                assert file_behind(llm) == bench.file
                change(llm)
                assert scores(llm) == result and file_behind(llm) is None
        assert scores(bystander) == expected and file_checksum(bench.file) == before


def assert_stored_exactly(model, cache_root, **options):
    bench = Bench(model, cache_root)
    packed, _ = bench.run("never", **options)
    assert bench.run(**options)[0] == packed
    assert bench.run(**options) == bench.run("copy", **options) == (packed, True)


def test_adapters_share_the_base_models_entry(tiny_llama, cache_root, tmp_path):
    def run(store_weights):
        with bench.start(store_weights, max_logprobs=-1, **adapters.LORA) as llm:
            (result,) = adapters.generate(llm, [{"prompt_token_ids": PROMPTS[0]}], [lora])
            return result.logprobs.tolist(), llm.compile_report().weights_cache_hit

    bench, lora = Bench(tiny_llama, cache_root), adapters.save_adapter(tiny_llama, tmp_path / "lora")
    plain, _ = bench.run()
    assert run("map") == (run("never")[0], True) and bench.run() == (plain, True)


def test_panels_that_spill(tiny_llama, cache_root, tmp_path):
    def widen(tensors):
        head = tensors["lm_head.weight"]
        return tensors | {"lm_head.weight": head * 4.0 ** -(torch.arange(head.shape[1]) % 30).bfloat16()}

    model = edited_copy(tiny_llama, tmp_path, tensors=widen)
    with Bench(model, cache_root).start(compress_weights=True) as llm:
        assert spilled_panels(runner_of(llm).model.lm_head.matrix.weight).any()
    assert_stored_exactly(model, cache_root, compress_weights=True)


@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "int8"},
        {"quantization": "row-scaled"},
        slow({"quantization": "int4"}),
        slow({"quantization": "fp8"}),
        slow({"weight_dtype": "float32"}),
        slow({"compress_weights": False}),
        slow({"model_impl": "transformers"}),
    ],
    ids=str,
)
def test_each_format_made_while_loading(tiny_llama, cache_root, monkeypatch, options):
    monkeypatch.setitem(formats.ADDED_FORMATS, "row-scaled", "tests.support.toy_format:RowScaled")
    assert_stored_exactly(tiny_llama, cache_root, **options)


@pytest.mark.parametrize("name", ["gptq in activation order", slow("awq"), slow("gguf"), slow("experts")])
def test_each_kind_of_checkpoint(cache_root, tmp_path, name):
    experts = (
        {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2} if name == "experts" else {}
    )
    model = save_tiny(tmp_path / "source", num_hidden_layers=1, **experts, **SIZES)
    if name == "gguf":
        model, _ = save_gguf(model, tmp_path / "m.gguf", lambda role: "Q4_K" if "ffn" in role else "Q8_0")
    elif not experts:
        model, _ = converted(model, tmp_path, *(awq() if name == "awq" else gptq(order_by=str)))
    assert_stored_exactly(model, cache_root)


@pytest.mark.slow
@pytest.mark.parametrize(
    "save", [save_pooling, lambda folder: save_vision(folder, "idefics3")], ids=["embedder", "vision"]
)
def test_models_with_other_parts(cache_root, tmp_path, save):
    def state(store_weights):
        with Bench(tmp_path, cache_root).start(store_weights, dtype="auto") as llm:
            tensors = {name: x.clone() for name, x in runner_of(llm).model.state_dict().items()}
            return tensors, llm.compile_report().weights_cache_hit

    save(tmp_path)
    (packed, _), (stored, is_hit) = state("map"), state("map")
    torch.testing.assert_close(stored, packed, rtol=0, atol=0)
    assert is_hit


@pytest.mark.slow
def test_each_rank_has_an_entry(bench):
    def run(store_weights):
        with bench.start(store_weights, tensor_parallel_size=2, max_logprobs=-1) as llm:
            return ranks.answers(llm)[1].tolist(), llm.compile_report().weights_cache_hit

    packed, _ = run("never")
    assert [run("map"), run("map")] == [(packed, False), (packed, True)] and len(bench.entries()) == 2
