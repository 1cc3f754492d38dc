import json
import shutil
from pathlib import Path

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

import compiled_llm.tokenizer
from compilation.cache.store import CompileCache
from compilation.config import CompilationConfig
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.requests.inputs import RequestError
from compiled_llm.server.openai.offsets import TextOffsets
from compiled_llm.tokenizer import Tokenizer, load_tokenizer
from model_executor.checkpoint import CheckpointError
from tests.support import vocabularies
from tests.support.vocabularies import byte_level, old_sentencepiece, sentencepiece_model, word_pieces

TEXTS = [
    "Hello, world",
    " a  12345 b\n\n1 ² ½",
    "it's 😀 日本語\r\n",
    "<|endoftext|>a<|im_end|> <s>a b</s><x>",
    "",
    "The ferry 8204\tleaves  AT DAWN; Cafe\u0301 \ufb01ne </s> the<|im_end|>ferry ",
    "the ferry 2048 " * 700,
]


@pytest.fixture
def cache(tmp_path):
    return CompileCache(CompilationConfig(cache_dir=str(tmp_path / "cache")))


@pytest.fixture
def save(tmp_path):
    def save(write, tokenizer_class, model_type=None, name="model", **settings):
        return vocabularies.save(tmp_path / name, write, tokenizer_class, model_type, **settings)

    return save


def is_built(name, cache):
    return "transformers_tokenizer" in vars(Tokenizer(name, cache=cache))


def assert_agrees_with_transformers(name):
    ours = Tokenizer(str(name))
    theirs = ours.transformers_tokenizer
    for text in TEXTS:
        token_ids = theirs.encode(text)
        assert ours.encode(text) == token_ids
        for skip in (False, True):
            assert ours.decode(token_ids, skip) == theirs.decode(token_ids, skip_special_tokens=skip)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_tokenizers_agree_with_transformers(name):
    assert_agrees_with_transformers(name)


@pytest.mark.parametrize(
    ("write", "named", "model_type", "chosen", "settings"),
    [
        (byte_level, "GPT2Tokenizer", "llama", "GPT2Tokenizer", {}),
        (byte_level, "GPT2Tokenizer", "phi3", "TokenizersBackend", {}),
        (byte_level, "Qwen2Tokenizer", "qwen2", "Qwen2Tokenizer", {}),
        (byte_level, "Qwen2Tokenizer", None, "Qwen2Tokenizer", {"split_special_tokens": True}),
        (byte_level, None, "gpt_neox", "GPTNeoXTokenizer", {"add_prefix_space": True}),
        (byte_level, "RobertaTokenizer", None, "RobertaTokenizer", {}),
        (byte_level, "CohereTokenizer", "a_plugins_model", "CohereTokenizer", {}),
        (old_sentencepiece, "LlamaTokenizer", "llama", "LlamaTokenizer", {"legacy": False}),
        (old_sentencepiece, "LlamaTokenizer", "phi3", "TokenizersBackend", {}),
        (old_sentencepiece, "LlamaTokenizer", "mistral", "TokenizersBackend", {}),
        (old_sentencepiece, "GemmaTokenizer", "gemma", "GemmaTokenizer", {}),
        (old_sentencepiece, "CodeLlamaTokenizer", "llama", "CodeLlamaTokenizer", {}),
        (sentencepiece_model, "LlamaTokenizer", "llama", "LlamaTokenizer", {"add_bos_token": True}),
        (word_pieces, "BertTokenizer", None, "BertTokenizer", {}),
    ],
)
def test_stored_ids_are_autotokenizers(save, cache, write, named, model_type, chosen, settings):
    folder = save(write, named, model_type, **settings)
    theirs = AutoTokenizer.from_pretrained(folder)
    assert type(theirs).__name__ == chosen
    Tokenizer(folder, cache=cache)
    ours = Tokenizer(folder, cache=cache)
    for text in TEXTS:
        for add in (True, False):
            assert ours.encode(text, add) == theirs.encode(text, add_special_tokens=add)
    assert ours.eos_token_id == theirs.eos_token_id
    assert "transformers_tokenizer" not in vars(ours)


def test_the_rules_for_a_name_on_the_hub_reach_its_snapshot(save, cache, tmp_path):
    found = {}
    for name in ("someone/coder", "deepseek-ai/deepseek-coder-1b"):
        snapshot = f"models--{name.replace('/', '--')}/snapshots/{'a' * 40}"
        folder = save(byte_level, "GPT2Tokenizer", "llama", snapshot)
        absent = Path(folder.replace("snapshots", ".no_exist"))
        absent.mkdir(parents=True)
        for file in ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja"):
            (absent / file).touch()
        (absent / "additional_chat_templates").touch()
        theirs = AutoTokenizer.from_pretrained(
            name, revision="a" * 40, cache_dir=tmp_path, local_files_only=True
        )
        found[name] = tuple(Tokenizer(name, "a" * 40, str(tmp_path), cache=cache).encode("2048 2048"))
        assert found[name] == tuple(theirs.encode("2048 2048"))
    assert len(set(found.values())) == 2


def test_codellamas_infilling_is_autotokenizers_and_leaves_other_texts_alone(save):
    folder = save(old_sentencepiece, "CodeLlamaTokenizer", "llama")
    ours = Tokenizer(folder)
    for text in ("the <FILL_ME> ferry", "the  ferry", "at<FILL_ME>dawn"):
        assert ours.encode(text) == AutoTokenizer.from_pretrained(folder).encode(text)
    with pytest.raises(RequestError, match="CodeLlamaTokenizer cannot encode"):
        ours.encode("a<FILL_ME>b<FILL_ME>c")


@pytest.mark.parametrize("rest", ["", "the ferry", "the ferry " * 1100])
def test_a_text_that_begins_with_bos_gets_no_second_one(save, rest):
    adding = Tokenizer(save(old_sentencepiece, "LlamaTokenizer"))
    assert adding.encode(rest).count(1) == 1
    assert adding.encode("<s>" + rest) == adding.encode("<s>" + rest, False)
    assert adding.encode(f"a<s>{rest}").count(1) == 2
    # What the user wrote stays, whether or not the tokenizer adds one.
    for tokenizer in (adding, Tokenizer(save(byte_level, "GPT2Tokenizer", name="plain"))):
        assert tokenizer.encode("<s><s>" + rest).count(1) == 2


def test_an_entry_is_keyed_by_what_can_change_the_ids(save, cache, monkeypatch):
    assert is_built(save(byte_level, "GPT2Tokenizer", "llama"), cache)
    folder = save(byte_level, "GPT2Tokenizer", "llama", name="copy")
    assert not is_built(folder, cache)
    for name, content, matters in [
        ("config.json", {"model_type": "llama", "hidden_size": 64}, False),
        ("config.json", {"model_type": "phi3"}, True),
        ("special_tokens_map.json", {"eos_token": "<|im_end|>"}, True),
        ("added_tokens.json", {"<x>": 999}, True),
        ("tokenizer_config.json", {"tokenizer_class": "Qwen2Tokenizer"}, True),
    ]:
        Path(folder, name).write_text(json.dumps(content))
        assert is_built(folder, cache) == matters, (name, content)
    monkeypatch.setattr(compiled_llm.tokenizer, "version", lambda library: "0")
    assert is_built(folder, cache)


def test_a_damaged_entry_is_rebuilt_and_entries_are_pruned(save, cache):
    folder = save(byte_level, "GPT2Tokenizer")
    expected = Tokenizer(folder, cache=cache).encode(TEXTS[1])
    (backend,) = cache.root.glob("tokenizer-*/backend.json")
    backend.write_text("{}")
    assert Tokenizer(folder, cache=cache).encode(TEXTS[1]) == expected
    assert not is_built(folder, cache)
    assert [entry.kind for entry in cache.prune(0)] == ["tokenizer"] and is_built(folder, cache)


@pytest.mark.parametrize("enabled", [True, False])
def test_an_engines_tokenizer_obeys_the_caches_options(tiny_llama, cache, enabled):
    options = {"cache_dir": str(cache.root), "enable_cache": enabled}
    args = EngineArgs(model=tiny_llama, optimization_level=0, compilation_config=options)
    assert load_tokenizer(args.create_engine_config()).eos_token_id == 257
    assert any(cache.root.glob("tokenizer-*")) == enabled


def test_a_tokenizer_loads_without_a_temporary_folder(tiny_llama, cache, monkeypatch):
    def refuse():
        raise FileNotFoundError("No usable temporary directory found")

    monkeypatch.setattr("tempfile.gettempdir", refuse)
    assert Tokenizer(tiny_llama, cache=cache).eos_token_id == 257


def test_a_class_that_cannot_give_its_ids_is_refused_and_no_code_is_run(save):
    with pytest.raises(CheckpointError, match="ByT5Tokenizer, cannot run on the tokenizers library"):
        Tokenizer(save(byte_level, "ByT5Tokenizer"))
    with pytest.raises(CheckpointError, match="finds no vocabulary"):
        Tokenizer(save(word_pieces, "GPT2Tokenizer", name="mismatched"))
    folder = save(byte_level, "Own", "own", name="own", auto_map={"AutoTokenizer": ["own.Own", None]})
    Path(folder, "own.py").write_text("raise SystemExit")
    with pytest.raises(CheckpointError, match="custom code"):
        Tokenizer(folder)


def test_saved_truncation_and_tokens_declared_beside_the_file_agree(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.enable_truncation(3)
    backend.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["added_tokens_decoder"] = {"258": {"content": "<x>", "special": True, "normalized": False}}
    settings["pad_token"] = "<|endoftext|>"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert_agrees_with_transformers(folder)
    assert Tokenizer(str(folder)).eos_token_id == 257


@pytest.mark.parametrize("legacy", [False, True])
def test_a_llama_2_style_tokenizer_agrees(tmp_path, legacy):
    vocabulary = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab", "▁a"]
    backend = tokenizers.Tokenizer(
        models.BPE({token: index for index, token in enumerate(vocabulary)}, [("▁", "a")], byte_fallback=True)
    )
    backend.add_special_tokens(vocabulary[:3])
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    backend.save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    ours = Tokenizer(str(tmp_path))
    assert [ours.encode(text) for text in TEXTS] == [
        ours.transformers_tokenizer.encode(text) for text in TEXTS
    ]
    token_ids = ours.encode("a aéb")
    assert list(map(ours.token_text, token_ids)) == ["<s>", " a", " a", "\ufffd", "\ufffd", "b"]
    assert b"".join(map(ours.token_bytes, token_ids)) == "<s> a aéb".encode()
    offsets = TextOffsets(ours, skip_special_tokens=True)
    assert offsets.of_prompt(token_ids, "a aéb") == [0, 0, 1, 3, 3, 4]
    assert offsets.of_output(token_ids) == [5, 5, 7, 9, 9, 10]


def test_offsets_count_a_character_once_however_many_tokens_it_takes():
    tokenizer, text = Tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"), "café 😀 ok"
    assert TextOffsets(tokenizer, True).of_prompt(tokenizer.encode(text), text)[-1] == text.index(" ok")


def test_a_folder_with_only_vocabulary_and_merges_works(tmp_path):
    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "He", "<|endoftext|>"]
    (tmp_path / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(vocabulary)}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\nH e\n")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert Tokenizer(str(tmp_path)).encode("He") == [256]
    assert_agrees_with_transformers(tmp_path)


def test_a_missing_or_damaged_tokenizer_is_named(tmp_path):
    with pytest.raises(CheckpointError, match="skip_tokenizer_init"):
        Tokenizer(str(tmp_path))
    (tmp_path / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(CheckpointError, match=r"tokenizer\.json"):
        Tokenizer(str(tmp_path))
