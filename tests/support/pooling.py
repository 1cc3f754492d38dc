"""Tiny encoders and classifiers, and what Transformers makes of them."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.support.checkpoints import randomise, seeded

WORDS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *"abcdefghijklmnopqrstuvwxyz"]
LENGTH = 48
TEXTS = ["a b c", "", "z [PAD] y x [SEP] w", " ".join(WORDS[4:] + WORDS[4:24]), "q [PAD]"]
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_OWN = {
    "distilbert": {"hidden_dim": 64},
    "modernbert": {
        "local_attention": 8,
        "global_attn_every_n_layers": 2,
        "cls_token_id": 0,
        "sep_token_id": 2,
    },
    "qwen3": {"num_key_value_heads": 1, "head_dim": 16},
    "gemma3_text": {"num_key_value_heads": 1, "head_dim": 16, "sliding_window": 8},
}


def save_pooling(folder, model_type="bert", labels=0, modules=None, files=None, **overrides):
    """`modules` are the kind and the config of each that follows the transformer."""
    from transformers import (
        AutoConfig,
        AutoModel,
        AutoModelForSequenceClassification,
        PreTrainedTokenizerFast,
    )

    skipped = 2 * (model_type in ("roberta", "xlm-roberta", "mpnet"))
    values = _SIZES | _OWN.get(model_type, {}) | {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    values |= {
        "vocab_size": len(WORDS),
        "max_position_embeddings": LENGTH + skipped,
        "num_labels": labels or 2,
    }
    config = AutoConfig.for_model(model_type, **values | overrides)
    with seeded():
        model = (AutoModelForSequenceClassification if labels else AutoModel).from_config(config)
    randomise(model, 0)
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    names = ["input_ids", *["token_type_ids"] * (model_type == "bert"), "attention_mask"]
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="[PAD]",
        sep_token="[SEP]",
        cls_token="[CLS]",
        model_input_names=names,
    ).save_pretrained(folder)
    files = dict(files or {})
    if modules:
        paths = [("Transformer", ""), *((kind, f"{at}_{kind}") for at, (kind, _) in enumerate(modules, 1))]
        files["modules.json"] = [
            {"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in paths
        ]
        files |= {f"{at}_{kind}/config.json": own for at, (kind, own) in enumerate(modules, 1) if own}
    for name, content in files.items():
        Path(folder, name).parent.mkdir(exist_ok=True)
        Path(folder, name).write_text(json.dumps(content))
    return str(folder)


@torch.no_grad()
def outputs_of(folder, texts, classifies=False, **tokenization):
    """For each text or pair, its hidden states or its logits."""
    from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

    kind = AutoModelForSequenceClassification if classifies else AutoModel
    model, tokenizer = (
        kind.from_pretrained(folder, attn_implementation="eager"),
        AutoTokenizer.from_pretrained(folder),
    )
    return [model(**tokenizer([text], return_tensors="pt", **tokenization))[0][0] for text in texts]


def assert_close(actual, expected):
    torch.testing.assert_close(torch.tensor(actual), torch.stack(list(expected)), atol=1e-4, rtol=1e-4)
