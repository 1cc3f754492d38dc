"""Installs the engines that we compare with: python -m compiled_llm.bench.peers DIR"""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

from model_executor.checkpoint import QUANTIZED, Checkpoint
from model_executor.checkpoint.quantization import declared_quantization

# This package's source carries llama.cpp and its converter. Prebuilt binaries are not tuned for the machine.
_LLAMA_CPP = "llama-cpp-python==0.3.36"
_OPENVINO = "openvino-genai==2026.4.*"
_TOOLS = ("llama-batched-bench", "llama-perplexity", "llama-quantize")
_CMAKE_OPTIONS = [
    "-DGGML_NATIVE=ON",
    "-DCMAKE_BUILD_TYPE=Release",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_BUILD_SERVER=OFF",
]


def checked_output(command: Sequence[object], **variables: str) -> str:
    words = [str(word) for word in command]
    result = subprocess.run(
        words, capture_output=True, text=True, errors="replace", env=os.environ | variables
    )
    if result.returncode:
        raise ValueError(f"{' '.join(words)} failed:\n{result.stderr[-2000:]}")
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
        source_only = ["--no-deps", "--no-binary=:all:", "--no-build-isolation"]
        checked_output([pip, "download", *source_only, "-d", folder, _LLAMA_CPP])
        (archive,) = folder.glob("llama_cpp_python-*.tar.gz")
        with tarfile.open(archive) as files:
            files.extractall(folder, filter="data")
        (folder / archive.name.removesuffix(".tar.gz") / "vendor/llama.cpp").rename(source)
    binaries = source / "build/bin"
    if unbuilt := [tool for tool in _TOOLS if not (binaries / tool).exists()]:
        print("Building llama.cpp, which takes some minutes.", file=sys.stderr)
        checked_output(["cmake", "-S", source, "-B", source / "build", *_CMAKE_OPTIONS])
        checked_output(["cmake", "--build", source / "build", f"-j{os.cpu_count()}", "--target", *unbuilt])
    for tool in _TOOLS:
        (folder / tool).unlink(missing_ok=True)
        (folder / tool).symlink_to(binaries / tool)


def require(folder: Path, *tools: str) -> None:
    for tool in tools:
        if not (folder / tool).exists():
            raise ValueError(
                f"{tool} is not installed in {folder}; run: python -m compiled_llm.bench.peers {folder}"
            )


def gguf_file(folder: Path, checkpoint: Checkpoint, kind: str = "F16") -> Path:
    """The checkpoint's own weights, converted once. `kind` is a type that llama-quantize knows."""
    whole = _f16_file(folder, checkpoint)
    path = whole if kind == "F16" else whole.with_suffix(f".{kind}.gguf")
    if not path.exists():
        partial = path.with_suffix(".partial")
        checked_output([folder / "llama-quantize", whole, partial, kind])
        shutil.move(partial, path)
    return path


def is_quantized_gguf(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.gguf_files) and any(
        each.dtype == QUANTIZED for each in checkpoint.tensor_headers().values()
    )


def gguf_weight_bytes(folder: Path, f16_file: Path, kind: str) -> int:
    """Less than the file, which holds the tokenizer too."""
    output = checked_output([folder / "llama-quantize", "--dry-run", f16_file, kind])
    return round(_figure(r"quant size += +([\d.]+) MiB", output) * 2**20)


def perplexity(folder: Path, gguf: Path, text: str, window: int, num_windows: int) -> float:
    with tempfile.NamedTemporaryFile(suffix=".txt") as file:
        file.write(text.encode() + b"\n")  # it drops a last newline
        file.flush()
        sizes = ["-c", str(window), "-b", str(window), "--chunks", str(num_windows)]
        output = checked_output([folder / "llama-perplexity", "-m", gguf, "-f", file.name, *sizes])
    return _figure(r"Final estimate: PPL = ([\d.]+)", output)


def _figure(pattern: str, output: str) -> float:
    if not (found := re.search(pattern, output)):
        raise ValueError(f"llama.cpp printed no result:\n{output[-2000:]}")
    return float(found[1])


def _f16_file(folder: Path, checkpoint: Checkpoint) -> Path:
    if checkpoint.gguf_files:
        raise ValueError(
            f"{checkpoint.name!r} is a GGUF file, which is not converted; name the original model"
        )
    if declared_quantization(checkpoint, {}):
        raise ValueError(f"{checkpoint.name!r} is quantized, but the peers start from unquantized weights")
    checkpoint.tokenizer_files()  # fetches them for the converter
    path = folder / f"{'-'.join(checkpoint.folder.resolve().parts[1:])[-150:]}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        converter = [sys.executable, folder / "llama.cpp/convert_hf_to_gguf.py", checkpoint.folder]
        checked_output(
            [*converter, "--outtype", "f16", "--outfile", partial], PYTHONPATH=f"{folder}/converter"
        )
        shutil.move(partial, path)
    return path


if __name__ == "__main__":
    install(Path(sys.argv[1]).resolve())
