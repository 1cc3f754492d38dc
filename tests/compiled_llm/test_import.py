import subprocess
import sys

import pytest

from compilation.cache.store import CompileCache
from compilation.config import CompilationConfig
from compiled_llm.tokenizer import Tokenizer


def run_script(folder, source):
    (folder / "script.py").write_text(source)
    return subprocess.run([sys.executable, "script.py"], cwd=folder, capture_output=True, text=True)


def test_the_exports_and_a_stored_tokenizer_need_neither_torch_nor_transformers(tmp_path, tiny_llama):
    Tokenizer(tiny_llama, cache=CompileCache(CompilationConfig(cache_dir=str(tmp_path))))
    result = run_script(
        tmp_path,
        "import sys\n"
        "from compiled_llm import *\n"
        "from compilation.cache.store import CompilationConfig, CompileCache\n"
        "from compiled_llm.tokenizer import Tokenizer\n"
        f"Tokenizer({tiny_llama!r}, cache=CompileCache(CompilationConfig(cache_dir='.'))).encode('a')\n"
        "print(LLM is CompiledLLM, {'torch', 'transformers'} & set(sys.modules))\n",
    )
    assert result.stdout == "True set()\n", result.stderr


def test_offline_generation_imports_nothing_of_the_server(tmp_path, tiny_llama):
    result = run_script(
        tmp_path,
        "import sys\n"
        "from compiled_llm import *\n"
        f"LLM({tiny_llama!r}, optimization_level=0).generate('a')\n"
        "print({'fastapi', 'llguidance', 'prometheus_client', 'uvicorn'} & set(sys.modules))\n",
    )
    assert result.stdout == "set()\n", result.stderr


@pytest.mark.parametrize("file", ["kv.py", "compilation/__init__.py", "model_executor.py"])
def test_a_users_file_that_shadows_a_package_is_named(tmp_path, file):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).touch()
    assert f"ImportError: {tmp_path / file} shadows" in run_script(tmp_path, "import compiled_llm").stderr


def test_help_waits_for_no_validator(tmp_path, monkeypatch):
    monkeypatch.delenv("COMPILED_LLM_LOGGING_LEVEL", raising=False)
    result = run_script(
        tmp_path,
        "import contextlib, sys\n"
        "from compiled_llm.cli.main import main\n"
        "with contextlib.suppress(SystemExit):\n"
        "    main(['serve', '--help'])\n"
        "print({'pydantic', 'pydantic_core'} & set(sys.modules))\n",
    )
    assert result.stdout.endswith("set()\n"), result.stderr
