"""Small trained vocabularies, in each of the forms that checkpoints ship."""

import json

import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

CORPUS = ["The ferry 8204 leaves at dawn, and it's  the 2048th.\n\nHello, world: a b 12345 2048 café"] * 3
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_end|>"]


def save(folder, write, tokenizer_class, model_type=None, **settings):
    folder.mkdir(parents=True)
    write(folder)
    settings |= {"tokenizer_class": tokenizer_class, "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if model_type:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return str(folder)


def byte_level(folder):
    """Its file splits digits in pairs, which no class does."""
    backend = Tokenizer(models.BPE())
    bytewise = backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        show_progress=False, special_tokens=SPECIAL, initial_alphabet=sorted(bytewise.alphabet())
    )
    backend.train_from_iterator(CORPUS, trainer)
    pairs = pre_tokenizers.Split(Regex(r"\d\d"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([pairs, bytewise])
    backend.decoder = decoders.ByteLevel()
    backend.save(str(folder / "tokenizer.json"))


def old_sentencepiece(folder):
    """As Llama 2's file: a normalizer writes the spaces, and BOS is added."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    backend.train_from_iterator(
        CORPUS, trainers.BpeTrainer(show_progress=False, special_tokens=SPECIAL + byte_tokens)
    )
    merges = list(map(tuple, json.loads(backend.to_str())["model"]["merges"]))
    backend = Tokenizer(models.BPE(backend.get_vocab(), merges, unk_token="<unk>", byte_fallback=True))
    backend.add_special_tokens(SPECIAL)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.save(str(folder / "tokenizer.json"))


def sentencepiece_model(folder):
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS),
            model_writer=file,
            model_type="bpe",
            vocab_size=320,
            byte_fallback=True,
            normalization_rule_name="identity",
            num_threads=1,
            minloglevel=2,
        )


def word_pieces(folder):
    letters = "abcdefghijklmnopqrstuvwxyz0123456789"
    tokens = ["[UNK]", "[CLS]", "[SEP]", "the", "ferry", *letters, *(f"##{letter}" for letter in letters)]
    (folder / "vocab.txt").write_text("\n".join(tokens))
