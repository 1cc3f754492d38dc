"""Tiny checkpoints that take images, drawn pictures, and Transformers' answers to them."""

import base64
import copy
import functools
import io
import json
import random
from collections import defaultdict
from pathlib import Path
from unittest import mock

import torch
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from compiled_llm import SamplingParams
from model_executor.sampling import Sampler
from tests.support.checkpoints import TINY, randomise, seeded
from tests.support.oracle import LOGPROB_TOLERANCE

_TOKENS = [
    *("<s>", "</s>", "<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"),
    *("<start_of_image>", "<end_of_image>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
]
IMAGE_TOKEN = 256 + _TOKENS.index("<image>")
_TOWER = {"hidden_size": 24, "intermediate_size": 38, "num_hidden_layers": 3, "num_attention_heads": 2}
_QWEN_TOWER = {
    "depth": 3,
    "hidden_size": 24,
    "intermediate_size": 38,
    "num_heads": 2,
    "patch_size": 3,
    "out_hidden_size": TINY["hidden_size"],
    "num_position_embeddings": 25,
}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
_QWEN_IDS = {"image_token_id": IMAGE_TOKEN, "video_token_id": 266, "vision_start_token_id": 264}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
_QWEN_FILES = (
    _COLOURS
    | {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 3, "merge_size": 2}
    | {"size": {"shortest_edge": 144, "longest_edge": 1500}},
    {"processor_class": "Qwen3VLProcessor"},
    "<|vision_start|><image><|vision_end|>",
)
_IDEFICS_CONFIG = {
    "text_config": TINY | {"model_type": "llama"},
    "vision_config": _TOWER | {"image_size": 25, "patch_size": 4},
    "scale_factor": 2,
    "image_token_id": IMAGE_TOKEN,
    "pad_token_id": 0,
}
_IDEFICS_SIZES = _COLOURS | {"size": {"longest_edge": 50}, "max_image_size": {"longest_edge": 25}}
# name: (the model's type, its config, its image processor's, its processor's, what a template writes)
FAMILIES = {
    "idefics3": (
        "idefics3",
        _IDEFICS_CONFIG,
        _IDEFICS_SIZES | {"image_processor_type": "Idefics3ImageProcessor"},
        {"processor_class": "Idefics3Processor", "image_seq_len": 9},
        "<image>",
    ),
    "smolvlm": (
        "smolvlm",
        _IDEFICS_CONFIG,
        _IDEFICS_SIZES | {"image_processor_type": "SmolVLMImageProcessor"},
        {"processor_class": "SmolVLMProcessor", "image_seq_len": 9},
        "<image>",
    ),
    "gemma3": (
        "gemma3",
        {
            "text_config": TINY | {"sliding_window": 21, "sliding_window_pattern": 2},
            "vision_config": _TOWER | {"image_size": 30, "patch_size": 3, "vision_use_head": False},
            "mm_tokens_per_image": 25,
            "tie_word_embeddings": False,
            "image_token_index": IMAGE_TOKEN,
        },
        _COLOURS | {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 30, "width": 30}},
        {"processor_class": "Gemma3Processor", "image_seq_length": 25},
        "<start_of_image>",
    ),
    "llava": (
        "llava",
        {
            "text_config": TINY | {"model_type": "llama"},
            "vision_config": _TOWER | {"model_type": "clip_vision_model", "image_size": 20, "patch_size": 4},
            "image_token_index": IMAGE_TOKEN,
        },
        {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 20}, "crop_size": 20},
        {"processor_class": "LlavaProcessor", "patch_size": 4, "num_additional_image_tokens": 1}
        | {"vision_feature_select_strategy": "default"},
        "<image>",
    ),
    # Granite scales its embeddings after the images have come in.
    "llava_siglip": (
        "llava",
        {
            "text_config": TINY | {"model_type": "granite", "embedding_multiplier": 3.0},
            "vision_config": _TOWER
            | {"model_type": "siglip_vision_model", "image_size": 20, "patch_size": 4},
            "image_token_index": IMAGE_TOKEN,
            "vision_feature_select_strategy": "full",
            "vision_feature_layer": [-1, 0, 1],
            "multimodal_projector_bias": False,
        },
        {"image_processor_type": "SiglipImageProcessor", "size": {"height": 20, "width": 20}},
        {"processor_class": "LlavaProcessor", "patch_size": 4, "vision_feature_select_strategy": "full"},
        "<image>",
    ),
    "qwen3_vl": (
        "qwen3_vl",
        _QWEN_IDS
        | {"text_config": TINY | {"rope_parameters": _MROPE | {"mrope_section": [6, 3, 3]}}}
        | {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}},
        *_QWEN_FILES,
    ),
    "qwen3_5": (
        "qwen3_5",
        _QWEN_IDS
        | {
            "text_config": TINY
            | {"rope_parameters": _MROPE | {"mrope_section": [2, 2, 2], "partial_rotary_factor": 0.5}}
            | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
            | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
            | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
            "vision_config": _QWEN_TOWER,
        },
        *_QWEN_FILES,
    ),
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
for _name, _more in (("qwen3_vl", {}), ("qwen3_5", {"shared_expert_intermediate_size": 12})):
    _, _values, *_files = FAMILIES[_name]
    _text = _values["text_config"] | _EXPERTS | _more
    FAMILIES[f"{_name}_moe"] = (f"{_name}_moe", _values | {"text_config": _text}, *_files)
# As LLaVA's, this shows nothing of a content that is a string.
_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}"
    "</s>{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def save_vision(folder, family, seed=0, dtype=torch.bfloat16):
    import transformers

    model_type, values, image_processor, processor, in_chat = copy.deepcopy(FAMILIES[family])
    with seeded():
        config = transformers.AutoConfig.for_model(model_type, **values)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    randomise(model, seed)
    with torch.no_grad():
        for weight in (each for each in model.parameters() if each.ndim > 3):
            weight *= (weight.shape[-1] / weight[0].numel()) ** 0.5
    model.to(dtype).save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_TOKENS)
    named = {"image_token": "<image>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", extra_special_tokens=named
    ).save_pretrained(folder)
    files = {
        "preprocessor_config.json": image_processor,
        "processor_config.json": processor,
        "chat_template.json": {"chat_template": _TEMPLATE.replace("IMAGE", in_chat)},
    }
    for name, content in files.items():
        Path(folder, name).write_text(json.dumps(content))
    return str(folder)


def picture(seed, size=(61, 43)):
    draws = random.Random(seed)
    image = Image.new("RGB", size, tuple(draws.randbytes(3)))
    for _ in range(8):
        xs, ys = (sorted(draws.sample(range(side), 2)) for side in size)
        shape = draws.choice([ImageDraw.Draw(image).ellipse, ImageDraw.Draw(image).rectangle])
        shape((xs[0], ys[0], xs[1], ys[1]), tuple(draws.randbytes(3)))
    return image


def file_of(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else file_of(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def asking(*parts):
    """A conversation of one message, from texts and images."""
    content = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts
    ]
    return [{"role": "user", "content": content}]


@functools.lru_cache(maxsize=2)
def transformers_pair(name):
    import transformers
    from transformers.models.auto.video_processing_auto import AutoVideoProcessor

    # Videos need torchvision, and SmolVLM's need num2words too.
    with (
        mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"),
        mock.patch("transformers.models.smolvlm.processing_smolvlm.num2words", str),
        mock.patch.object(AutoVideoProcessor, "from_pretrained", lambda *_, **__: None),
    ):
        processor = transformers.AutoProcessor.from_pretrained(name, backend="pil")
    kind = transformers.AutoModelForImageTextToText
    return processor, kind.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()


def chat(llm, conversations, max_tokens=6, **options):
    """Greedy. Each output comes with the log-probabilities of the whole vocabulary at each of its tokens."""
    seen, sample = defaultdict(dict), Sampler._sample

    def spy(self, logits, sequences):
        for row, sequence in zip(logits.log_softmax(-1).cpu(), sequences, strict=True):
            seen[sequence.sequence_id][sequence.start + sequence.num_tokens] = row
        return sample(self, logits, sequences)

    # Transformers would look for a picture for such a token.
    bias = (
        dict.fromkeys([IMAGE_TOKEN, _QWEN_IDS["video_token_id"]], -100)
        if llm.engine.runner.vocab_size < 999
        else None
    )
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logit_bias=bias)
    with mock.patch.object(Sampler, "_sample", spy):
        outputs = llm.chat(conversations, params, use_tqdm=False, **options)
    rows = [
        [row for _, row in sorted(each.items())][:max_tokens]
        for _, each in sorted(seen.items())[-len(outputs) :]
    ]
    return list(zip(outputs, map(torch.stack, rows), strict=True))


@torch.no_grad()
def expected_logprobs(name, conversations, results, **processor_kwargs):
    processor, model = transformers_pair(name)
    for conversation, (output, logprobs) in zip(conversations, results, strict=True):
        text = processor.tokenizer.apply_chat_template(
            conversation, chat_template=processor.chat_template, add_generation_prompt=True, tokenize=False
        )
        images = [part["image"] for each in conversation for part in each["content"] if "image" in part]
        inputs = processor(
            text=[text],
            images=images or None,
            add_special_tokens=False,
            return_tensors="pt",
            **processor_kwargs,
        )
        assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
        reply = torch.tensor([output.outputs[0].token_ids[:-1]])
        more = {"input_ids": reply, "attention_mask": torch.ones_like(reply)}
        for key in inputs.keys() & {*more, "token_type_ids", "mm_token_type_ids"}:
            inputs[key] = torch.cat([inputs[key], more.get(key, torch.zeros_like(reply))], dim=1)
        yield model(**inputs, use_cache=False).logits[0, -len(logprobs) :].log_softmax(-1)


def assert_as_transformers(name, conversations, results, **processor_kwargs):
    theirs = expected_logprobs(name, conversations, results, **processor_kwargs)
    for (_, logprobs), expected in zip(results, theirs, strict=True):
        torch.testing.assert_close(logprobs, expected, rtol=0, atol=LOGPROB_TOLERANCE)
        assert logprobs.argmax(-1).tolist() == expected.argmax(-1).tolist()
