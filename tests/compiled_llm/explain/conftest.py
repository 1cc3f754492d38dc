import contextlib
import functools
import io
import json
import shutil
from types import SimpleNamespace

import pytest

from compiled_llm.cli.main import main
from tests.support import zoo
from tests.support.pooling import save_pooling
from tests.support.vision import FAMILIES, save_vision

SMALL = "--max-num-seqs 2 --cudagraph-capture-sizes 1 --skip-tokenizer-init"


def explain(model, folder, flags):
    with contextlib.redirect_stdout(io.StringIO()) as summary:
        assert main(["explain", str(model), "--device", "cpu", *flags.split(), "--output", str(folder)]) == 0
    report = json.loads((folder / "report.json").read_text())
    return SimpleNamespace(model=str(model), folder=folder, summary=summary.getvalue(), report=report)


@pytest.fixture(scope="session")
def explained(tiny_llama, tmp_path_factory):
    """One run at -O2, of a model whose name is markup, into a folder that holds a file already.

    No other test has 93 tokens in a step, so this misses the cache. The embedding is left to Inductor.
    """
    model = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("model") / "<" / "script><img src=x>")
    folder = tmp_path_factory.mktemp("explained")
    (folder / "notes.txt").write_text("mine")
    flags = "--dtype float32 --max-num-seqs 16 --max-num-batched-tokens 93 --hf-token hf_secret"
    flags += " -cc.pass_config.fuse_embedding=false"
    markup = '--additional-config {"note":"</script><img/src=x>"}'
    return explain(model, folder, f"{flags} --cudagraph-capture-sizes 1,2,4,8 {markup}")


@pytest.fixture(scope="session")
def other_runs(tiny_llama, tmp_path_factory):
    """Makes each run when it is first asked for. A name that is not listed is a type of Transformers."""
    flags_for_llama = {
        "-O0": "-O0",
        "-O3": "-O3",
        "int8": "--quantization int8",
        "int8 with LoRA": "--quantization int8 --enable-lora",
        "speculation and LoRA": '-O0 --enable-lora --speculative-config {"method":"ngram"}',
        "custom ops": "-cc.custom_ops=all",
        "no Inductor": "-cc.backend=eager",
    }

    @functools.cache
    def run(name):
        folder = tmp_path_factory.mktemp("run")
        if name in flags_for_llama:
            return explain(tiny_llama, folder, f"{SMALL} {flags_for_llama[name]}")
        if name in FAMILIES:
            flags = SMALL.removesuffix("--skip-tokenizer-init")
            return explain(save_vision(folder / "model", name), folder, flags)
        model = save_pooling(folder / "model") if name == "bert" else zoo.save(folder / "model", name)
        return explain(model, folder, SMALL)

    return run
