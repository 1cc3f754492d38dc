import random

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from compiled_llm.engine.detokenizer import Detokenizer
from compiled_llm.tokenizer import Tokenizer

TEXT = "the cat 😀😀 saw é 日本語 the  cat"


def byte_level():
    """One token joins a space to the first byte of an emoji."""
    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġð", "th"]
    backend = tokenizers.Tokenizer(
        models.BPE({token: index for index, token in enumerate(vocabulary)}, [("Ġ", "ð"), ("t", "h")])
    )
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def byte_fallback():
    """Like Llama 2's: it drops the first space, and blots out a whole run of bytes if one is wrong."""
    vocabulary = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁thecasw", "▁c"]
    backend = tokenizers.Tokenizer(
        models.BPE({token: index for index, token in enumerate(vocabulary)}, [("▁", "c")], byte_fallback=True)
    )
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return backend


def load(build, folder):
    build().save(str(folder / "tokenizer.json"))
    return Tokenizer(str(folder))


def pieces(tokenizer, prompt, output):
    detokenizer = Detokenizer(tokenizer, prompt, skip_special_tokens=True)
    return [*map(detokenizer.add, output), detokenizer.flush()]


@pytest.mark.parametrize("build", [byte_level, byte_fallback])
def test_wherever_the_prompt_ends_the_output_is_the_rest_of_the_text(build, tmp_path):
    tokenizer = load(build, tmp_path)
    token_ids = tokenizer.encode(TEXT)
    in_prompt = ""
    for cut in range(2, len(token_ids)):
        in_prompt = max(in_prompt, tokenizer.decode(token_ids[:cut]).rstrip("\ufffd"), key=len)
        assert in_prompt + "".join(pieces(tokenizer, token_ids[:cut], token_ids[cut:])) == TEXT


@pytest.mark.parametrize("build", [byte_level, byte_fallback])
def test_a_character_comes_out_with_its_last_byte(build, tmp_path):
    tokenizer = load(build, tmp_path)
    prompt = tokenizer.encode("a")
    output = tokenizer.encode("a😀é")[len(prompt) :]
    assert pieces(tokenizer, prompt, output) == ["", "", "", "😀", "", "é", ""]


@pytest.mark.parametrize("build", [byte_level, byte_fallback])
def test_a_character_that_the_prompt_leaves_broken_stays_out_of_the_output(build, tmp_path):
    tokenizer = load(build, tmp_path)
    assert "".join(pieces(tokenizer, tokenizer.encode("a😀")[:-2], tokenizer.encode("cat")[-2:])) == "at"


def test_random_bytes_decode_as_they_do_all_at_once(tmp_path):
    tokenizer, rng = load(byte_level, tmp_path), random.Random(0)
    for _ in range(300):
        output = rng.choices(range(270), k=30)
        assert "".join(pieces(tokenizer, tokenizer.encode("the"), output)) == tokenizer.decode(output)


def test_random_fallback_bytes_lose_no_ordinary_token(tmp_path):
    tokenizer, rng = load(byte_fallback, tmp_path), random.Random(0)
    (w,) = tokenizer.encode("w")[1:]
    for _ in range(300):
        output = rng.choices([*range(128, 256), *[w] * 30], k=30)
        assert "".join(pieces(tokenizer, tokenizer.encode("the"), output)).count("w") == output.count(w)


def test_the_work_for_a_token_does_not_grow_with_the_text(tmp_path, monkeypatch):
    tokenizer, lengths = load(byte_level, tmp_path), []
    token_ids, decode = tokenizer.encode(TEXT * 20), tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids, skip: lengths.append(len(ids)) or decode(ids, skip))
    pieces(tokenizer, token_ids, token_ids)
    assert max(lengths) <= 8
