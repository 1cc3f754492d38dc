"""Which variant of a kernel a processor gets, and what happens to one that is wrong."""

import ctypes
import os
import platform
import re
import subprocess

import pytest

from compilation.cache.store import CompileCache
from compilation.config import CompilationConfig
from compilation.native import build
from model_executor.kernels.cpu import library, processor
from model_executor.kernels.cpu.processor import Variant
from tests.support.emulation import cross_compiler

SKYLAKE = "avx2 avx512f avx512bw"


@pytest.mark.parametrize(
    ("features", "in_12_bits", "bfloat", "int8"),
    [
        ("sse2", False, None, "vector"),
        ("avx2", True, None, "vector"),
        (SKYLAKE, True, None, "vector"),
        (f"{SKYLAKE} avx512_bf16", True, "bf16", "vector"),
        (f"{SKYLAKE} avx512_bf16 amx_bf16 amx_int8", True, "AMX", "AMX"),
        ("asimd asimddp bf16", False, "bf16", "vector"),
    ],
)
def test_the_choice_follows_the_features(monkeypatch, features, in_12_bits, bfloat, int8):
    monkeypatch.setattr(processor, "cpu_features", lambda: features)
    monkeypatch.setattr(processor, "vector_lanes", processor.vector_lanes.__wrapped__)
    monkeypatch.setattr(processor, "_may_use_tiles", lambda: True)
    assert processor.gains_from_12_bits() == in_12_bits
    assert (processor.bfloat_variants(True)[0].name if processor.has_bfloat_dots() else None) == bfloat
    assert processor.quantized_variants()[0].name == int8


@pytest.mark.parametrize(
    ("features", "expected"),
    [("sse4a avx512_vp2intersect", True), ("sse4a avx512_bf16", False), ("avx512_vp2intersect", False)],
    ids=["Zen 5", "Zen 4", "Tiger Lake"],
)
def test_zen_5_is_told_from_processors_that_share_its_features(monkeypatch, features, expected):
    monkeypatch.setattr(processor, "cpu_features", lambda: f"{SKYLAKE} {features}")
    assert processor.is_zen_5() == expected


@pytest.mark.compiles
def test_a_variant_that_differs_crashes_or_does_not_build_is_dropped_at_every_start(
    tmp_path, monkeypatch, caplog
):
    (tmp_path / "toy.cpp").write_text('extern "C" bool passes_self_check() { CHECK; }\nint number = NUMBER;')
    monkeypatch.setattr(library, "_FOLDER", tmp_path)
    checks = {
        "wrong": "return false",
        "crashing": "__builtin_trap()",
        "unknown": "?",
        "flawless one": "return true",
    }
    variants = [Variant(name, (f"-DCHECK={code}", f"-DNUMBER={len(name)}")) for name, code in checks.items()]
    for compiler in (os.environ.get("CXX", ""), "none-is-installed"):
        monkeypatch.setenv("CXX", compiler)
        caplog.clear()
        cache = CompileCache(CompilationConfig(cache_dir=str(tmp_path / "cache")))
        chosen = library._best_library(cache, "toy.cpp", "native", variants)
        assert ctypes.c_int.in_dll(chosen, "number").value == len("flawless one")
        dropped = [record.args[0] for record in caplog.records if record.levelname == "WARNING"]
        assert dropped == ["wrong", "crashing", "unknown"]


@pytest.mark.compiles
def test_a_check_that_was_killed_is_made_again(tmp_path, monkeypatch):
    source = 'extern "C" bool passes_self_check() { return !getenv("KILL") || raise(SIGKILL); }'
    (tmp_path / "toy.cpp").write_text(f"#include <csignal>\n#include <cstdlib>\n{source}")
    monkeypatch.setattr(library, "_FOLDER", tmp_path)
    cache = CompileCache(CompilationConfig(cache_dir=str(tmp_path / "cache")))
    monkeypatch.setenv("KILL", "1")
    with pytest.raises(ValueError, match="status -9"):
        library._best_library(cache, "toy.cpp", "native", [Variant("only")])
    monkeypatch.delenv("KILL")
    assert library._best_library(cache, "toy.cpp", "native", [Variant("only")]).passes_self_check()


@pytest.mark.slow
def test_the_self_check_notices_a_wrong_product(tmp_path, monkeypatch):
    for source in library._FOLDER.glob("*.[hc]*"):
        (tmp_path / source.name).write_text(source.read_text().replace("pairs & 0xffff0000", "pairs << 16"))
    monkeypatch.setattr(library, "_FOLDER", tmp_path)
    monkeypatch.setattr(processor, "bfloat_variants", lambda *_, **__: [Variant("vector")])
    with pytest.raises(ValueError, match="failed their comparison"):
        library.load_bfloat(CompileCache(CompilationConfig(enable_cache=False)), 12, 1)


def assembly(source, processor_name, *defines, stage="-S"):
    flags = [*build._FLAGS, stage, "-o-", f"-march={processor_name}", *(f"-D{each}" for each in defines)]
    return subprocess.check_output([*build.find_compiler(), *flags, library._FOLDER / source], text=True)


on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")
BFLOAT = ("VECTOR_LANES=16", "WEIGHT_BITS=12", "ROUND_ROWS=1")


@pytest.mark.compiles
@on_x86
@pytest.mark.parametrize(
    "arguments",
    [
        ("bfloat.cpp", *BFLOAT, "AMX"),
        ("bfloat.cpp", *BFLOAT, "BFLOAT_DOTS"),
        ("quantized.cpp", "VECTOR_LANES=16", "CODING=8", "AMX"),
        ("int16.cpp", "VECTOR_LANES=16"),
    ],
    ids="-".join,
)
def test_the_variants_for_newer_processors_are_valid_code(arguments):
    """Only the slow tests run them, but a change to the shared headers must not break them unseen."""
    source, *defines = arguments
    assert assembly(source, "sapphirerapids", *defines, stage="-fsyntax-only") == ""


@pytest.mark.slow
@on_x86
@pytest.mark.parametrize(
    ("instruction", "arguments"),
    [
        ("vpdpbusd", ("quantized.cpp", "cascadelake", "VECTOR_LANES=16", "CODING=8")),
        ("vpdpbusd", ("quantized.cpp", "alderlake", "VECTOR_LANES=8", "CODING=8")),
        ("tdpbssd", ("quantized.cpp", "sapphirerapids", "VECTOR_LANES=16", "CODING=8", "AMX")),
        ("tdpbf16ps", ("bfloat.cpp", "sapphirerapids", *BFLOAT, "AMX")),
    ],
)
def test_a_build_for_another_processor_uses_its_instruction(instruction, arguments):
    assert instruction in assembly(*arguments)


@pytest.mark.slow
@on_x86
def test_the_bf16_tile_keeps_its_24_sums_in_registers():
    blocks = re.split(r"\n\.L\w+:|\n\tj\w+", assembly("bfloat.cpp", "cooperlake", *BFLOAT, "BFLOAT_DOTS"))
    loop = max(blocks, key=lambda block: block.count("vdpbf16ps"))
    assert len(set(re.findall(r"vdpbf16ps.*(%zmm\d+)\n", loop))) == 24
    assert not re.search(r"vmov.*\t%zmm", loop)


@pytest.mark.slow
@on_x86
def test_the_bf16_tile_for_arm_neither_spills_nor_broadcasts():
    defines = ["-DVECTOR_LANES=4", "-DWEIGHT_BITS=16", "-DROUND_ROWS=1", "-DBFLOAT_DOTS"]
    command = [cross_compiler(), *build._FLAGS, "-S", "-o-", "-mcpu=neoverse-v1", *defines]
    code = subprocess.check_output([*command, library._FOLDER / "bfloat.cpp"], text=True)
    loop = max(re.split(r"\n\.L\w+:|\n\tb\w{0,2}\t", code), key=lambda block: block.count("bfdot"))
    assert len(set(re.findall(r"bfdot (v\d+)", loop))) == 24
    assert "[sp" not in loop and "\tdup\t" not in loop
