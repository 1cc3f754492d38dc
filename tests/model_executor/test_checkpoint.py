import json
import shutil
import threading
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save

from compiled_llm.cli.main import main
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.tokenizer import load_tokenizer
from model_executor.checkpoint import Checkpoint, CheckpointError
from tests.support import engines, gguf_files, oracle
from tests.support.checkpoints import CHAT_TEMPLATE, TINY, save_tiny
from tests.support.hub import ADVICE, NAME, MockHub

WEIGHTS, TOOLS = "model.safetensors", "additional_chat_templates/tool_use.jinja"
NEWER = {"chat_template.jinja": b"newer", WEIGHTS: b"newer", "added_tokens.json": b"{}"}


@pytest.fixture
def hub(tiny_llama, tmp_path, monkeypatch):
    with MockHub() as hub:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        hub.first = hub.push(tiny_llama, {TOOLS: b"tools", "pytorch_model.bin": b"pickle"})
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()


@pytest.fixture
def go_offline(monkeypatch):
    def go_offline():
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    return go_offline


def start():
    """What an engine reads, by a new Checkpoint for each part as it does."""
    paths = [Checkpoint(NAME).file(name) for name in ("config.json", "generation_config.json", WEIGHTS)]
    folder = Checkpoint(NAME).folder
    paths += Checkpoint(NAME).tokenizer_files()
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if path}


def wanted(hub, commit):
    return {name: content for name, content in hub.commits[commit].items() if name != "pytorch_model.bin"}


def test_small_files_come_together_and_weights_later_from_the_same_commit(hub, tiny_llama, capfd):
    assert Checkpoint(NAME).read_json("config.json")["hidden_size"] == TINY["hidden_size"]
    assert set(hub.sent) == wanted(hub, hub.first).keys() - {WEIGHTS}
    newer = hub.push(tiny_llama, NEWER)
    assert start() == wanted(hub, hub.first)
    assert Checkpoint(NAME).commit == hub.first
    assert Checkpoint(NAME, newer).file(WEIGHTS).read_bytes() == b"newer"
    assert capfd.readouterr().err == ""


def test_an_engines_config_keeps_its_commit_and_its_tokenizer_chats_offline(hub, tiny_llama, go_offline):
    config = EngineArgs(model=NAME).create_engine_config()
    assert WEIGHTS not in hub.sent
    hub.push(tiny_llama, NEWER)
    huggingface_hub.snapshot_download(NAME)  # Another client moves the branch in the cache.
    go_offline()
    assert config.model_config.revision == hub.first
    assert load_tokenizer(config).transformers_tokenizer.chat_template["default"] == CHAT_TEMPLATE


def test_a_warm_start_makes_no_request_and_works_offline(hub, go_offline, caplog):
    first = start()
    hub.requests.clear()
    assert start() == first and hub.requests == []
    go_offline()
    assert start() == first and "already downloaded" not in caplog.text


@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja", TOOLS])
def test_an_optional_file_that_cannot_be_fetched_is_an_error_until_it_can(hub, go_offline, monkeypatch, name):
    hub.failing = {name}
    for _ in range(2):
        with pytest.raises(CheckpointError, match="cannot get"):
            start()
    go_offline()
    with pytest.raises(CheckpointError, match="cannot get"):
        start()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    hub.failing = set()
    assert start() == wanted(hub, hub.first)


def test_a_cache_without_a_listing_starts_offline_and_is_completed_at_its_commit(
    hub, tiny_llama, go_offline, monkeypatch, caplog
):
    names = {"config.json", "tokenizer.json", "tokenizer_config.json", WEIGHTS}
    for name in names:
        huggingface_hub.hf_hub_download(NAME, name)
    hub.push(tiny_llama, NEWER)
    go_offline()
    assert start().keys() == names and "already downloaded" in caplog.text
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert start() == wanted(hub, hub.first)


def test_hf_download_needs_no_further_request_and_moves_to_a_newer_commit(hub, tiny_llama):
    start()
    newer = hub.push(tiny_llama, NEWER)
    huggingface_hub.snapshot_download(NAME)
    hub.requests.clear()
    assert start() == wanted(hub, newer) and hub.requests == []


def test_weights_that_were_never_fetched_are_not_called_absent(hub, go_offline):
    huggingface_hub.hf_hub_download(NAME, "config.json")
    go_offline()
    with pytest.raises(CheckpointError, match=f"cannot get {WEIGHTS}"):
        Checkpoint(NAME).file(WEIGHTS)


def test_a_repository_without_a_config_stays_at_one_commit(hub, tiny_llama):
    hub.push(
        tiny_llama, {"config.json": None, "adapter_config.json": b"{}", "adapter_model.safetensors": b"1"}
    )
    assert Checkpoint(NAME).read_json("adapter_config.json") == {}
    hub.push(tiny_llama, {"adapter_model.safetensors": b"2"})
    assert Checkpoint(NAME).file("adapter_model.safetensors").read_bytes() == b"1"
    assert Checkpoint(NAME).file("config.json") is None


def test_refusals_keep_what_the_hub_says(hub):
    with pytest.raises(CheckpointError, match="Repository Not Found"):
        Checkpoint("someone/else").file("config.json")
    with pytest.raises(CheckpointError, match="Revision Not Found"):
        Checkpoint(NAME, "nowhere").file("config.json")
    hub.gated = True
    for _ in range(2):
        with pytest.raises(CheckpointError, match=ADVICE):
            start()


def test_tensors_are_listed_from_headers_alone(hub, tiny_llama, tmp_path):
    headers = Checkpoint(NAME).tensor_headers()
    assert headers["model.embed_tokens.weight"] == ((TINY["vocab_size"], TINY["hidden_size"]), "BF16")
    assert headers == Checkpoint(tiny_llama).tensor_headers()

    shards = {
        "1.safetensors": save({"a": torch.zeros(2, 3)}),
        "2.safetensors": save({"a": torch.zeros(9), "b": torch.zeros(4, dtype=torch.int8)}),
    }
    index = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).encode()
    sharded = hub.push(tiny_llama, {WEIGHTS: None, f"{WEIGHTS}.index.json": index, **shards})
    assert Checkpoint(NAME, sharded).tensor_headers() == {"a": ((2, 3), "F32"), "b": ((4,), "I8")}
    assert not [name for name in hub.sent if name.endswith(".safetensors")]

    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / WEIGHTS).write_bytes(b"damaged")
    with pytest.raises(CheckpointError, match="as safetensors"):
        Checkpoint(str(folder)).tensor_headers()


def test_check_imports_a_model_without_fetching_its_weights(hub, capsys):
    assert main(["check", NAME, "--model-impl", "transformers", "--device", "cpu"]) == 0
    assert "yes: LlamaForCausalLM, imported from Transformers" in capsys.readouterr().out
    assert "config.json" in hub.sent and WEIGHTS not in hub.sent


def test_a_gguf_file_on_the_hub_is_chosen_by_its_tag_and_fetched_only_to_run(hub, tmp_path, capsys):
    source = save_tiny(tmp_path / "source", num_hidden_layers=1, **gguf_files.SIZES)
    file, plain = gguf_files.save_gguf(source, tmp_path / "m.gguf", lambda _: "Q8_0")
    (tmp_path / "empty").mkdir()
    hub.push(tmp_path / "empty", {"q8/tiny-Q8_0.gguf": Path(file).read_bytes(), "tiny-Q4_0.gguf": b"other"})
    for name in (f"{NAME}:q8_0", f"{NAME}/q8/tiny-Q8_0.gguf"):
        assert main(["check", name, "-O0"]) == 0
    assert main(["check", NAME, "-O0"]) == 1 and f"as in {NAME}:Q8_0" in capsys.readouterr().out
    assert hub.sent == []
    for _ in range(2):
        hub.requests.clear()
        with engines.start(f"{NAME}:Q8_0", optimization_level=0, quantize_activations=False) as llm:
            oracle.assert_float32_promise(plain, oracle.generate(llm, oracle.random_prompts([5]), 2))
    assert hub.sent == ["q8/tiny-Q8_0.gguf"] and hub.requests == []


def test_a_scheme_in_a_file_of_its_own_is_refused_before_any_download(hub, tiny_llama):
    hub.push(tiny_llama, {"hf_quant_config.json": b'{"quantization": {"quant_algo": "NVFP4"}}'})
    with pytest.raises(CheckpointError, match="NVFP4"):
        engines.start(NAME, optimization_level=0)
    assert "model.safetensors" not in hub.sent
