import json
import re
import shutil
import subprocess
import sys

import pytest

from compiled_llm.cli.main import COMMANDS, main


@pytest.mark.parametrize("command", COMMANDS)
def test_help_is_grouped_and_imports_nothing_heavy(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "compiled_llm", command, "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "transformers", "huggingface_hub", "yaml"}
    groups = r"CacheConfig:.*--block-size.*SchedulerConfig:.*--max-num-seqs"
    assert re.search({"cache": "prune", "bench": "compare"}.get(command, groups), result.stdout, re.S)


def test_top_level_help_and_version(capsys):
    assert main(["--help"]) == 0
    assert set(COMMANDS) <= set(capsys.readouterr().out.split())
    assert main(["--version"]) == 0
    assert re.match(r"\d+\.\d+", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "start with a command"),
        ("genrate MODEL", "did you mean 'generate'"),
        ("config", "no model is given"),
        ("config MODEL --model other", "two models"),
        ("config MODEL extra", "unexpected argument 'extra'"),
        ("config ./nowhere", "is not a folder"),
        ("config --max-modl-len 9 MODEL", "unknown flag --max-modl-len; did you mean '--max-model-len'"),
        ("config MODEL --max-model 9", "did you mean '--max-model-len'"),
        ("config MODEL --cpu-offload-gb=4", "an option of vLLM"),
        ("config MODEL --attention-config.backend=X", "use attention_backend"),
        ("config MODEL --cudagraph-mode FULL", "-cc.cudagraph_mode=VALUE"),
        ("config MODEL -O9", "optimization_level must be from 0 to 3"),
        ("config MODEL -O.2", "optimization_level must be an integer"),
        ("config MODEL -O.mode=3", "optimization_level must be an integer"),
        ("config MODEL --seed.x=3", "not dotted keys"),
        ("config MODEL -cc.mod=3", "did you mean 'mode'"),
        ("config MODEL -cc.mode=fast", "mode must be one of NONE (0)"),
        ("config MODEL -cc.mode", "-cc.mode needs a value"),
        ("config MODEL -cc {mode:3}", "not valid JSON"),
        ("config MODEL --cudagraph-capture-sizes 1 -2", "must be at least 1; got -2"),
        ("config MODEL -cc.cudagraph_capture_sizes=[]", "needs at least one size"),
        ("config MODEL -tp 4", "does not divide"),
    ],
)
def test_a_mistake_exits_2_with_one_line(tiny_llama, capsys, line, message):
    assert main([tiny_llama if word == "MODEL" else word for word in line.split()]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


@pytest.fixture
def config_only(tiny_llama, tmp_path):
    """A model's folder without weights or tokenizer."""
    shutil.copy(f"{tiny_llama}/config.json", tmp_path)
    return str(tmp_path)


def test_config_shows_each_value_with_its_source(config_only, tmp_path, capsys):
    path = tmp_path / "engine.yaml"
    path.write_text(f"model: {config_only}\nblock-size: 8\nhf-token: hunter2\n")
    assert main(["config", "--config", str(path), "--device", "cpu", "-O1", "--seed", "3"]) == 0
    out = capsys.readouterr().out
    rows = {name: " ".join(rest) for name, *rest in map(str.split, out.splitlines())}
    assert rows["model_config.seed"] == "3 (flag)"
    assert rows["cache_config.block_size"] == f"8 ({path}:2)"
    assert rows["compilation_config.cudagraph_mode"] == "PIECEWISE (-O1)"
    assert rows["model_config.max_model_len"] == "384 (model)"
    assert rows["scheduler_config.max_num_seqs"] == "128 (cpu default)"
    assert rows["model_config.max_logprobs"] == "20 (default)"
    assert "hunter2" not in out


def test_config_reads_a_servers_options(config_only, tmp_path, capsys):
    (path := tmp_path / "server.yaml").write_text("api-key: hunter2\n")
    assert main(["config", config_only, "--config", str(path), "--port", "81"]) == 0
    out = capsys.readouterr().out
    assert "port 81 (flag)" in " ".join(out.split()) and "hunter2" not in out


def test_config_as_json(config_only, capsys):
    flags = ["--json", "-cc.pass_config.fuse_silu_mul=false", "--hf-token", "hunter2"]
    assert main(["config", config_only, *flags]) == 0
    config = json.loads(capsys.readouterr().out)
    assert config["model_config"]["hf_token"] == "***"
    assert config["compilation_config"]["pass_config"]["fuse_silu_mul"] is False
