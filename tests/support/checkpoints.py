"""Small random checkpoints, written by Transformers itself."""

import contextlib
import copy
import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# No size is a multiple of a kernel's tile.
TINY = {
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 106,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 384,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": None,
}
TINY_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 8,
    "patch_size": 2,
}
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def save_tiny(folder, model_type="llama", dtype=torch.bfloat16, seed=0, shard_size="1GB", **overrides):
    """Every parameter is random, norms and biases too, so that leaving one out changes the output."""
    from transformers import AutoConfig, AutoModelForCausalLM

    values = copy.deepcopy({**TINY, **overrides})  # Transformers edits the dicts that it is given
    if model_type == "gemma3":
        values = {"text_config": values, "vision_config": dict(TINY_VISION), "mm_tokens_per_image": 4}
    with seeded():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **values))
    randomise(model, seed)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    save_byte_tokenizer(folder)
    return str(folder)


def edited_copy(source, folder, config=None, tensors=None):
    """`config` and `tensors` each take the checkpoint's dict and return the one to save."""
    folder = Path(shutil.copytree(source, folder, dirs_exist_ok=True))
    if config:
        path = folder / "config.json"
        path.write_text(json.dumps(config(json.loads(path.read_text()))))
    if tensors:
        edited = tensors(load_file(Path(source) / "model.safetensors"))
        save_file(edited, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)


@contextlib.contextmanager
def seeded():
    """For building a model: `randomise` keeps what Transformers drew for its vectors, such as decay rates."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@torch.no_grad()
def randomise(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 1:
            parameter.add_(0.3 * noise)
        else:
            parameter.copy_(1.5 * noise * parameter.shape[-1] ** -0.5)


def save_byte_tokenizer(folder):
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)
