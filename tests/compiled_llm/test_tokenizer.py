import json
import shutil

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from compiled_llm.server.openai.offsets import TextOffsets
from compiled_llm.tokenizer import Tokenizer
from model_executor.checkpoint import CheckpointError

TEXTS = [
    "Hello, world",
    " a  12345 b\n\n1 ² ½",
    "it's 😀 日本語\r\n",
    "<|endoftext|>a<|im_end|> <s>a b</s><x>",
    "",
]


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
