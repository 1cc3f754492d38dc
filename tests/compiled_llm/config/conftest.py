import argparse
import importlib.util
import sys
import types

import pytest

from compiled_llm.config.engine_args import EngineArgs
from model_executor import platforms


@pytest.fixture
def resolve(tiny_llama):
    def resolve(**options):
        return EngineArgs(tiny_llama, **{"device": "cpu", **options}).create_engine_config()

    return resolve


@pytest.fixture
def from_flags(tiny_llama):
    def from_flags(*flags):
        parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
        namespace = parser.parse_args(["--model", tiny_llama, "--device", "cpu", *map(str, flags)])
        return EngineArgs.from_cli_args(namespace).create_engine_config()

    return from_flags


@pytest.fixture
def yaml_file(tmp_path):
    def write(content):
        path = tmp_path / "engine.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def on_gpu(tiny_llama, monkeypatch):
    """Resolves a config as if on a GPU that has Triton and no flash-attn."""
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    if importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")

    def on_gpu(
        model=tiny_llama, *, gpu="NVIDIA L4", gib=24, capability=(8, 9), args_class=EngineArgs, **options
    ):
        platform = platforms.CudaPlatform(gpu, gib << 30, capability)
        monkeypatch.setattr(platforms, "detect_platform", lambda device: platform)
        return args_class(model, **options).create_engine_config()

    return on_gpu


@pytest.fixture
def flash_attn(on_gpu, monkeypatch):
    module = types.ModuleType("flash_attn")
    module.flash_attn_varlen_func = object()
    monkeypatch.setitem(sys.modules, "flash_attn", module)
    return module
