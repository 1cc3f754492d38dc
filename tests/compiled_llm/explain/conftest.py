import contextlib
import io
import json
import shutil
from types import SimpleNamespace

import pytest

from compiled_llm.cli.main import main


@pytest.fixture(scope="session")
def explained(tiny_llama, tmp_path_factory):
    """One run at -O2, of a model whose name is markup, into a folder that holds a file already."""
    model = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("model") / "<" / "script><img src=x>")
    folder = tmp_path_factory.mktemp("explained")
    (folder / "notes.txt").write_text("mine")
    flags = "--dtype float32 --max-num-seqs 16 --max-num-batched-tokens 96 --device cpu --hf-token hf_secret"
    sizes = ["--cudagraph-capture-sizes", "1,2,4,8"]
    with contextlib.redirect_stdout(io.StringIO()) as summary:
        assert main(["explain", str(model), *flags.split(), *sizes, "--output", str(folder)]) == 0
    report = json.loads((folder / "report.json").read_text())
    return SimpleNamespace(model=str(model), folder=folder, summary=summary.getvalue(), report=report)
