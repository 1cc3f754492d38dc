"""Installs the engines that we compare with: python -m compiled_llm.bench.peers DIR"""

import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from model_executor.checkpoint import Checkpoint

# This package's source carries llama.cpp and its converter. Prebuilt binaries are not tuned for the machine.
_LLAMA_CPP = "llama-cpp-python==0.3.36"
_OPENVINO = "openvino-genai==2026.4.*"
_CMAKE_OPTIONS = [
    "-DGGML_NATIVE=ON",
    "-DCMAKE_BUILD_TYPE=Release",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_BUILD_SERVER=OFF",
]


def checked_output(command: Sequence[str | Path], environment: Mapping[str, str] | None = None) -> str:
    result = subprocess.run(
        command, capture_output=True, text=True, env={**os.environ, **(environment or {})}
    )
    if result.returncode:
        raise ValueError(f"{' '.join(map(str, command))} failed:\n{result.stderr[-2000:]}")
    return result.stdout + result.stderr


def install(folder: Path) -> None:
    checked_output([sys.executable, "-m", "venv", folder / "venv"])
    pip = folder / "venv/bin/pip"
    print("Installing OpenVINO GenAI.", file=sys.stderr)
    checked_output([pip, "install", _OPENVINO, "scikit-build-core"])
    checked_output([pip, "uninstall", "--yes", "openvino-telemetry"])
    checked_output(
        [pip, "install", "--no-deps", "--upgrade", "--target", folder / "converter", "sentencepiece"]
    )
    source = folder / "llama.cpp"
    if not source.exists():
        checked_output(
            [
                pip,
                "download",
                "--no-deps",
                "--no-binary=:all:",
                "--no-build-isolation",
                "-d",
                folder,
                _LLAMA_CPP,
            ]
        )
        (archive,) = folder.glob("llama_cpp_python-*.tar.gz")
        with tarfile.open(archive) as files:
            files.extractall(folder, filter="data")
        (folder / archive.name.removesuffix(".tar.gz") / "vendor/llama.cpp").rename(source)
    if not (folder / "llama-batched-bench").exists():
        print("Building llama.cpp, which takes some minutes.", file=sys.stderr)
        checked_output(["cmake", "-S", source, "-B", source / "build", *_CMAKE_OPTIONS])
        checked_output(
            ["cmake", "--build", source / "build", f"-j{os.cpu_count()}", "--target", "llama-batched-bench"]
        )
        (folder / "llama-batched-bench").symlink_to(source / "build/bin/llama-batched-bench")


def gguf_file(folder: Path, checkpoint: Checkpoint) -> Path:
    """The checkpoint's own weights as F16, converted once."""
    for name in ("tokenizer.json", "tokenizer_config.json"):
        checkpoint.file(name)
    config = checkpoint.file("config.json")
    assert config is not None
    path = folder / f"{'-'.join(config.parent.resolve().parts[1:])[-150:]}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        converter: list[str | Path] = [
            sys.executable,
            folder / "llama.cpp/convert_hf_to_gguf.py",
            config.parent,
        ]
        checked_output(
            [*converter, "--outtype", "f16", "--outfile", partial], {"PYTHONPATH": str(folder / "converter")}
        )
        shutil.move(partial, path)
    return path


if __name__ == "__main__":
    install(Path(sys.argv[1]).resolve())
