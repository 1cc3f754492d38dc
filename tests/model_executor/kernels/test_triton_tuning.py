"""The table of tiles: how it is filled, and what follows from it. Timings are scripted."""

import logging

import pytest
import torch

from tests.support.checkpoints import save_tiny
from tests.support.engines import runner_of, start
from tests.support.kernel_cases import Target
from tests.support.triton_linear_cases import check_fused_linear

triton = pytest.importorskip("triton")

from model_executor.kernels.triton import attention, linear, tiles, tuning  # noqa: E402

pytestmark = [
    pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="Triton's interpreter is off"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]

CPU = torch.device("cpu")
WORK = tuning.LinearWork(linear.Matmul(1, torch.float16, 8, 32, gated=False), adds_residual=True)


@pytest.fixture(autouse=True)
def empty_table(monkeypatch):
    monkeypatch.setattr(tiles, "_table", {})
    tiles.find.cache_clear()
    yield
    tiles.find.cache_clear()


def script_times(monkeypatch, of_tiling, default):
    def microseconds(run, copies, device):
        return of_tiling(run.args[0]) if hasattr(run, "args") else default

    monkeypatch.setattr(tuning, "microseconds", microseconds)


@pytest.mark.parametrize(("ours", "tile"), [(9.0, [16, 256, 4, 4]), (9.9, None)])
def test_a_tile_must_be_clearly_faster_and_is_then_what_runs(monkeypatch, tmp_path, ours, tile):
    script_times(monkeypatch, lambda tiling: ours if tiling and tiling.features == 16 else 10.0, default=9.5)
    assert tuning.tune(WORK, CPU) == []
    tiles.save(tmp_path / "tiles.json")
    tiles._table.clear()
    tiles.load(tmp_path / "tiles.json")
    assert tiles.find(CPU, WORK.shape).tile == tile
    assert tuning.fusing_pays([WORK], CPU) == bool(tile)

    launched, launch = [], linear.in_one_kernel
    monkeypatch.setattr(
        linear, "in_one_kernel", lambda *given: launched.append(list(given[1])) or launch(*given)
    )
    check_fused_linear(Target("triton", dtype=torch.float16), tokens=1, features=8, depth=32)
    assert launched == ([tile] if tile else [])


def test_a_matmul_that_was_not_measured_is_not_fused():
    tiles.record(CPU, WORK.shape, tiles.Measured([8, 512, 4, 3], 1.0, 9.0))
    other = tuning.LinearWork(WORK.matmul._replace(depth=64), adds_residual=True)
    assert not tuning.fusing_pays([WORK, other], CPU)


def test_a_tile_that_gives_a_wrong_result_is_never_chosen(monkeypatch):
    script_times(monkeypatch, lambda tiling: 1.0 if tiling else 10.0, default=10.0)
    monkeypatch.setattr(linear, "in_one_kernel", lambda *_: torch.full((1, 8), torch.nan))
    assert len(tuning.tune(WORK, CPU)) == 6
    assert tiles.find(CPU, WORK.shape).tile is None


def test_attention_takes_its_tile_from_the_table(monkeypatch):
    script_times(monkeypatch, lambda tiling: tiling.keys, default=None)
    heads = attention.Heads(True, torch.float16, torch.float16, 16, 2)
    assert tuning.tune(tuning.AttentionWork(heads, 1, 16, length=40, batch=2), CPU) == []
    assert (heads.default_tiling(CPU).keys, heads.best_tiling(CPU).keys) == (64, 32)


@pytest.mark.parametrize(("shared_kib", "programs"), [(228, 3), (164, 2), (100, 1)])
def test_decode_counts_on_as_many_programs_as_its_shared_memory_allows(monkeypatch, shared_kib, programs):
    monkeypatch.setattr(attention, "shared_bytes_per_processor", lambda device: shared_kib << 10)
    heads = attention.Heads(True, torch.bfloat16, torch.bfloat16, 128, 4)
    assert heads.default_tiling(CPU).programs_per_processor == programs


@pytest.mark.slow
def test_o3_measures_once_and_fuses_only_what_won(monkeypatch, tmp_path, caplog):
    sizes = {"num_hidden_layers": 1, "hidden_size": 24, "intermediate_size": 16, "head_dim": 8}
    model = save_tiny(tmp_path / "model", **sizes)

    def is_fused(level, cache):
        tiles._table.clear()
        tiles.find.cache_clear()
        compilation = {"backend": "eager", "cudagraph_mode": "NONE", "cache_dir": str(tmp_path / cache)}
        backends = {"kernel_backend": "triton", "attention_backend": "triton"}
        with start(model, compilation, optimization_level=level, **backends) as llm:
            fused = runner_of(llm).model.layers[0].mlp.down_proj.matrix.is_fused
            assert bool(llm.compile_report().pass_matches["fuse_residual_matmul"]) == fused
            return fused

    script_times(monkeypatch, lambda tiling: 1.0 if tiling else 10.0, default=9.0)
    with caplog.at_level(logging.INFO):
        assert (is_fused(2, "a"), is_fused(3, "a")) == (False, True)
    assert "use cuBLAS" in caplog.text and "use the fused Triton kernel" in caplog.text
    script_times(monkeypatch, lambda tiling: 11.0 if tiling else 10.0, default=9.0)
    assert (is_fused(3, "a"), is_fused(3, "b")) == (True, False)
