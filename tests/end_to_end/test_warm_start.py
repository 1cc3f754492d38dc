"""The compile cache under whole engines, and across processes."""

import json
import os
import re
import shutil
import subprocess
import sys
from unittest import mock

import pytest

from compilation.cache.entry import Entry
from compilation.piece_code import KERNELS_FILE
from compiled_llm.cli.main import main
from tests.support import oracle
from tests.support.checkpoints import save_tiny
from tests.support.engines import FUSIONS, MIXED, start
from tests.support.marks import slow

pytestmark = pytest.mark.compiles

PROMPT = [5, 6, 7]
SCRIPT = f"""
import json, sys
from compiled_llm import SamplingParams
from tests.support.engines import start
llm = start(sys.argv[1], {{"backend": sys.argv[3], **{MIXED}}}, seed=int(sys.argv[2]))
params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
(output,) = llm.generate({{"prompt_token_ids": {PROMPT}}}, params, use_tqdm=False)
heavy = sorted({{"torch._dynamo", "torch._inductor", "sympy", "transformers"}} & sys.modules.keys())
report = llm.compile_report()
print(json.dumps([output.outputs[0].token_ids, report.compilations, report.cache_hit, heavy]))
"""


@pytest.fixture(scope="module")
def expected(tiny_llama):
    with start(tiny_llama, optimization_level=0) as llm:
        return oracle.generate(llm, [PROMPT])[0].tokens


@pytest.fixture(scope="module")
def entries(tiny_llama):
    """The folders of the shared cache that the model's engine loads."""
    start(tiny_llama, MIXED).close()
    with mock.patch.object(Entry, "verify", autospec=True, side_effect=Entry.verify) as verify:
        start(tiny_llama, MIXED).close()
    folders = {call.args[0].folder for call in verify.call_args_list}
    assert any((folder / KERNELS_FILE).exists() for folder in folders), "Inductor built nothing"
    return folders


@pytest.fixture
def warm(entries, tmp_path):
    """A cache that holds the model, and no other program."""
    root = tmp_path / "cache"
    for folder in entries:
        shutil.copytree(folder, root / folder.name)
    return root


@pytest.fixture
def launch(tiny_llama, pytestconfig):
    def launch(root, seed=0, backend="inductor", **variables):
        environment = {
            **os.environ,
            "COMPILED_LLM_CACHE_ROOT": str(root),
            "OMP_NUM_THREADS": "1",
            **variables,
        }
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, "-c", SCRIPT, tiny_llama, str(seed), backend]
        return subprocess.Popen(command, env=environment, cwd=pytestconfig.rootpath, **pipes)

    return launch


def outcome(process):
    """Tokens, compilations, whether it was a hit, the heavy modules that it imported, and its log."""
    out, log = process.communicate()
    assert process.returncode == 0, log
    return *json.loads(out), log


def test_a_warm_start_needs_no_compiler_dynamo_home_or_temporary_folder(warm, launch, expected, tmp_path):
    empty = tmp_path / "empty"
    empty.mkdir()
    elsewhere = dict.fromkeys(
        ["PATH", "HOME", "XDG_CACHE_HOME", "TMPDIR", "TORCHINDUCTOR_CACHE_DIR"], str(empty)
    )
    process = launch(warm, seed=7, COMPILED_LLM_LOGGING_LEVEL="DEBUG", **elsewhere)
    *result, log = outcome(process)
    assert result == [expected, 0, True, []]
    assert re.search(r"Started in .*config .*tokenizer .*weights .*; compile cache hit", log)
    assert not any(empty.iterdir())


def test_another_process_extracts_a_new_tokenizer_as_this_one_would(warm, launch, expected):
    def tokenizers():
        return {path.relative_to(warm): json.loads(path.read_bytes()) for path in warm.glob("tokenizer-*/*")}

    ours = tokenizers()
    shutil.rmtree(next(warm.glob("tokenizer-*")))
    assert outcome(launch(warm))[:4] == (expected, 0, True, []) and tokenizers() == ours


def test_a_fine_tune_hits_its_base_models_entry_at_any_pool_size(tiny_llama, tmp_path):
    start(tiny_llama).close()
    tuned = save_tiny(tmp_path, seed=1)
    with start(tuned, {"cudagraph_capture_sizes": [3]}, num_gpu_blocks_override=1, max_num_seqs=3) as llm:
        assert llm.compile_report().cache_hit
        oracle.assert_float32_promise(tuned, oracle.generate(llm, [PROMPT]))


@pytest.mark.parametrize(
    ("compilation", "options", "factor"),
    [
        ({}, {"hf_overrides": {"rms_norm_eps": 0.5}}, "architecture.norm_eps"),
        slow({}, {"dtype": "bfloat16"}, "model.dtype"),
        slow({}, {"block_size": 32}, "cache.block_size"),
        slow({"compile_sizes": [4]}, {}, "compile_sizes"),
        *[slow({"pass_config": {name: False}}, {}, name) for name in (*FUSIONS, "eliminate_noops")],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("backend", ["eager", slow("inductor")])
def test_a_setting_that_shapes_the_code_misses(tiny_llama, warm, backend, compilation, options, factor):
    def run(compilation, options):
        with start(tiny_llama, {"backend": backend, "cache_dir": str(warm), **compilation}, **options) as llm:
            return oracle.generate(llm, [PROMPT])[0].logprobs, llm.compile_report().cache_miss_reason

    run({}, {})
    logprobs, reason = run(compilation, options)
    assert factor in reason
    for entry in warm.glob("program-*"):
        shutil.rmtree(entry)
    assert logprobs.equal(run(compilation, options)[0])


@pytest.mark.slow
def test_damaged_artefacts_are_rebuilt(warm, launch, expected):
    os.truncate(next(warm.glob("launcher-*/*.so")), 100)
    library = next(warm.glob("program-*/*.so"))
    library.write_bytes(bytes(library.stat().st_size))
    tokens, _, hit, _, log = outcome(launch(warm))
    assert (tokens, hit, log.count("fails its checksum")) == (expected, False, 2)


@pytest.mark.parametrize(("count", "backend"), [(2, "eager"), slow(4, "inductor")])
def test_processes_share_one_compile_after_one_was_killed_compiling(warm, launch, expected, count, backend):
    for entry in warm.glob("program-*"):
        shutil.rmtree(entry)
    victim = launch(warm, backend=backend)
    assert any("Tracing the model" in line for line in victim.stderr)
    victim.kill()
    victim.communicate()
    results = [outcome(process) for process in [launch(warm, backend=backend) for _ in range(count)]]
    assert [tokens for tokens, *_ in results] == [expected] * count
    assert sorted(hit for _, _, hit, *_ in results) == [False] + [True] * (count - 1)
    assert any("did not finish" in log for *_, log in results)


@pytest.mark.slow
def test_four_processes_start_on_an_empty_cache(tmp_path, launch, expected):
    results = [outcome(process) for process in [launch(tmp_path) for _ in range(4)]]
    assert [tokens for tokens, *_ in results] == [expected] * 4
    assert outcome(launch(tmp_path, PATH=""))[:3] == (expected, 0, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "variable", ["COMPILED_LLM_DISABLE_COMPILE_CACHE", "TORCHINDUCTOR_FORCE_DISABLE_CACHES"]
)
def test_compiling_works_with_caches_off(warm, launch, expected, variable):
    for entry in warm.glob("program-*"):
        shutil.rmtree(entry)
    assert outcome(launch(warm, **{variable: "1"}))[:3] == (expected, 3, False)
    assert any(warm.glob("program-*")) == variable.startswith("TORCH")


@pytest.mark.slow
def test_a_downloaded_model_starts_with_the_hub_unreachable(tiny_llama, tmp_path):
    import socket

    repository = tmp_path / "models--someone--tiny"
    shutil.copytree(tiny_llama, repository / "snapshots" / ("a" * 40))
    (repository / "snapshots" / ("a" * 40) / "generation_config.json").unlink()  # not known to be absent
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    with socket.socket() as closed:  # bound, but not listening
        closed.bind(("127.0.0.1", 0))
        environment = {**os.environ, "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        command = [
            sys.executable,
            "-m",
            "compiled_llm",
            "generate",
            "someone/tiny",
            "--download-dir",
            tmp_path,
        ]
        result = subprocess.run(
            [*command, "-O0", "--prompt", "hi", "--json"], env=environment, capture_output=True, text=True
        )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["outputs"][0]["token_ids"]


def test_compile_and_cache_commands(tiny_llama, warm, capsys):
    def run(*words):
        assert main(words) == 0
        return capsys.readouterr().out

    flags = ["--dtype", "float32", "--max-num-seqs", "2", "-cc.backend=eager", f"-cc.cache_dir={warm}"]
    assert run("compile", tiny_llama, *flags).startswith("Compiled 3 distinct pieces")
    assert run("compile", tiny_llama, *flags).startswith("Already compiled")
    assert run("cache", "list", "--cache-dir", str(warm)).count("LlamaForCausalLM of width 72") == 2
    assert "Removed 0 entries" in run("cache", "prune", "--cache-dir", str(warm), "--max-bytes", "1G")
    assert "\n0 entries" in run("cache", "clear", "--cache-dir", str(warm))
    assert main(["compile", tiny_llama, "-O0"]) == 2
