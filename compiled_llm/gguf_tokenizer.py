"""The tokenizer that a GGUF file's metadata stands for."""

from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from model_executor.checkpoint import CheckpointError
from model_executor.checkpoint.gguf_header import Strings
from model_executor.checkpoint.gguf_model import GGUFModel

_SPACE = "\u2581"
# Gemma's vocabulary gives half a million.
_MOST_MERGES = 1 << 21
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _by_case(digits: str, ending: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


class Splitting(NamedTuple):
    """How a byte-level vocabulary cuts a text before it merges."""

    patterns: tuple[str, ...]
    composes: bool = False
    # Whether a piece that is a token itself skips the merges.
    takes_whole_words: bool = False
    # Unless the file says.
    adds_bos: bool = False
    # These see the text with each byte written as a character.
    later_patterns: tuple[str, ...] = ()


# By the names that llama.cpp gives them.
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        # SmolLM's tokenizer.json also cuts at each digit, but AutoTokenizer, whose ids we give, drops that.
        "gpt-2 phi-2 smollm": Splitting((_GPT2,)),
        "mpt olmo": Splitting((_GPT2,), composes=True),
        "starcoder refact command-r codeshell minerva-7b": Splitting((r"\p{N}", _GPT2)),
        "llama3 llama-v3 llama-bpe falcon3 lfm2": Splitting((_by_letters("{1,3}"),), False, True, True),
        "dbrx smaug-bpe": Splitting((_by_letters("{1,3}"),)),
        "qwen2 deepseek-r1-qwen megrez": Splitting((_by_letters(""),), composes=True),
        "qwen35": Splitting((_by_letters("", r"\p{L}\p{M}"),), composes=True),
        "stablelm2": Splitting((_by_letters(""),)),
        "tekken": Splitting((_by_case("", ""),), False, True, True),
        "gpt-4o llama4": Splitting((_by_case("{1,3}", f"{_CONTRACTION}?"),), takes_whole_words=True),
        "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2), later_patterns=(r"\p{N}+", "[0-9]{3}")),
        "bloom": Splitting((" ?[^(\\s|[.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c])]+",)),
        "deepseek-coder": Splitting(
            (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")
        ),
    }.items()
    for name in names.split()
}
_SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def gguf_tokenizer(model: GGUFModel) -> tuple[Tokenizer, dict[str, Any]]:
    """With it come the arguments that make it one of Transformers'."""
    tokens = list(model.value("tokenizer.ggml.tokens", Strings))
    kinds = _for_each_token(model, "token_type", np.full(len(tokens), TokenType.NORMAL))
    if (kind := model.value("tokenizer.ggml.model", str)) == "gpt2":
        tokenizer, adds_bos = _byte_level(model, tokens)
    elif kind == "llama":
        # The converter writes the spaces of an added token as they are.
        tokens = [token.replace(" ", _SPACE) if not token.strip(" ") else token for token in tokens]
        tokenizer, adds_bos = _sentencepiece(model, tokens, kinds), True
    else:
        raise CheckpointError(f"its tokenizer is of the kind {kind!r:.40}, which is not supported")
    tokenizer.add_tokens(_added_tokens(model, tokens, kinds, kind == "llama"))
    ids = {
        name: model.value(f"tokenizer.ggml.{key}_token_id", int, -1) for name, key in _SPECIAL_TOKENS.items()
    }
    special = {name: tokens[index] for name, index in ids.items() if 0 <= index < len(tokens)}
    ends = [
        [name] * (name in special and model.value(f"tokenizer.ggml.add_{name}", bool, default))
        for name, default in (("bos_token", adds_bos), ("eos_token", False))
    ]
    named = [{"id": name, "ids": [ids[name]], "tokens": [special[name]]} for name in (*ends[0], *ends[1])]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*ends[0], "$A", *ends[1]], special_tokens=named
    )
    return tokenizer, {**special, "chat_template": _chat_templates(model)}


def _for_each_token(model: GGUFModel, key: str, default: np.ndarray) -> list[Any]:
    if len(values := model.value(f"tokenizer.ggml.{key}", np.ndarray, default)) != len(default):
        raise CheckpointError(f"its {key} has {len(values)} entries for {len(default)} tokens")
    return values.tolist()


def _byte_level(model: GGUFModel, tokens: list[str]) -> tuple[Tokenizer, bool]:
    # Without the name, llama.cpp guesses, and the ids may be wrong.
    if (name := model.value("tokenizer.ggml.pre", str, None)) not in _SPLITTINGS:
        raise CheckpointError(
            f"its pre-tokenizer is {name!r:.40}, and these are known: {', '.join(_SPLITTINGS)}"
        )
    splitting = _SPLITTINGS[name]
    merges = [(*merge.split(" ", 1),) for merge in model.value("tokenizer.ggml.merges", Strings)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.takes_whole_words))
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    cuts, later_cuts = (
        [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
        for patterns in (splitting.patterns, splitting.later_patterns)
    )
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.Sequence([*cuts, to_bytes, *later_cuts]),
        decoders.ByteLevel(),
    )
    return tokenizer, splitting.adds_bos


def _sentencepiece(model: GGUFModel, tokens: list[str], kinds: list[int]) -> Tokenizer:
    """SentencePiece joins the two pieces whose union has the best score, which gives an order of merges."""
    scores = _for_each_token(model, "scores", np.zeros(len(tokens)))
    if model.architecture.startswith(
        "gemma"
    ):  # Its scores are not in the order of its merges, but its ids are.
        scores = [-index for index in range(len(tokens))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    joins = (
        (-scores[index], -cut, index, token[:cut], token[cut:])
        for index, token in enumerate(tokens)
        if kinds[index] in (TokenType.NORMAL, TokenType.USER_DEFINED) and len(token) <= 256
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    )
    if len(ranked := sorted(islice(joins, _MOST_MERGES + 1))) > _MOST_MERGES:
        raise CheckpointError(f"its vocabulary stands for over {_MOST_MERGES} merges")
    unknown = tokens[kinds.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in kinds else None
    merges = [each[-2:] for each in ranked]
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    adds_space = model.value("tokenizer.ggml.add_space_prefix", bool, True)
    if adds_space and model.architecture == "phi3":  # It adds one after each special token too.
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend(_SPACE), normalizers.Replace(" ", _SPACE)]
        )
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
            _SPACE, "first" if adds_space else "never", split=False
        )
    tokenizer.decoder = decoders.Sequence(decoding + [decoders.Strip(" ", left=1)] * adds_space)
    return tokenizer


def _added_tokens(
    model: GGUFModel, tokens: list[str], kinds: list[int], is_sentencepiece: bool
) -> list[AddedToken]:
    # The file does not say that most of Phi-3's swallow the white space after them.
    is_phi3 = is_sentencepiece and model.architecture == "phi3"
    return [
        AddedToken(
            token,
            normalized=False,
            special=kind != TokenType.USER_DEFINED,
            rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, kind in zip(tokens, kinds, strict=True)
        if token and kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    ]


def _chat_templates(model: GGUFModel) -> str | dict[str, str] | None:
    key = "tokenizer.chat_template"
    default = model.value(key, str, None)
    named = {
        name.removeprefix(f"{key}."): model.value(name, str)
        for name in model.metadata
        if name.startswith(f"{key}.")
    }
    return ({"default": default} if default else {}) | named if named else default
