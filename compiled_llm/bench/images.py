"""compiled-llm bench images: the time from an image's file to the first token, against Transformers."""

import functools
import io
import random
import time
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image, ImageDraw

from compiled_llm.api.llm import CompiledLLM
from compiled_llm.bench.alternation import ROW_COLUMNS, summarise, take_turns
from compiled_llm.bench.options import BenchArgs, ImageOptions, RoundOptions
from compiled_llm.bench.report import facts_of, print_report
from compiled_llm.requests.sampling_params import SamplingParams
from model_executor.kernels.cpu.processor import has_bfloat_dots

_QUESTION = "Describe this picture."
_ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1)


def run(args: BenchArgs) -> None:
    load, rounds = args.build(ImageOptions), args.build(RoundOptions)
    clock = time.process_time if load.cpu_time else time.perf_counter
    # Each round has a new picture, so that nothing comes from a cache.
    warm_up, *files = (_drawn(seed, load.width, load.height) for seed in range(rounds.rounds + 1))
    with CompiledLLM.from_engine_args(args) as llm:
        llm.engine.requests.require_images()
        peer, tokens, model_seconds = _Transformers(llm), dict[bytes, set[int]](), list[float]()

        def ours(file: bytes) -> int:
            return llm.chat(_asking(file), _ONE_TOKEN, use_tqdm=False)[0].outputs[0].token_ids[0]

        def timed(first_token: Callable[[bytes], int], file: bytes) -> float:
            start = clock()
            tokens.setdefault(file, set()).add(first_token(file))
            return clock() - start

        def theirs(file: bytes) -> int:
            inputs = peer.inputs(file)
            start = clock()
            token = peer.first_token(inputs)
            model_seconds.append(clock() - start)
            return token

        ours(warm_up)
        dtype = min(peer.dtypes, key=lambda each: peer.trial(each, warm_up, clock))
        name = f"Transformers ({str(dtype).removeprefix('torch.')})"
        peer.load(dtype)
        contenders = {"compiled-llm": functools.partial(timed, ours), name: functools.partial(timed, theirs)}
        workload, tiles_before = f"{load.width} x {load.height}", llm.compile_report().encoded_tiles
        times = take_turns(workload, contenders, files)
        rows = summarise(workload, {**times, f"{name}, not counting its processor": model_seconds})
        result = {
            **facts_of(llm.config, measured=False),
            "prompt tokens": len(llm.render_chat(_asking(warm_up))[0]["prompt_token_ids"]),
            "tiles encoded in a round": (llm.compile_report().encoded_tiles - tiles_before) / len(files),
            "Transformers' image processor": type(peer.processor.image_processor).__name__,
            "rounds with the same first token": sum(len(each) == 1 for each in tokens.values()),
            "rows": rows,
        }
    print_report(result, rounds.json, rows=ROW_COLUMNS)


def _drawn(seed: int, width: int, height: int) -> bytes:
    draws = random.Random(seed)
    canvas = ImageDraw.Draw(image := Image.new("RGB", (width, height), "white"))
    for _ in range(12):
        (left, right), (top, bottom) = (sorted(draws.sample(range(side), 2)) for side in image.size)
        draws.choice([canvas.ellipse, canvas.rectangle])(
            (left, top, right, bottom), tuple(draws.randbytes(3))
        )
    # Without grain, tiles of one colour would be alike, and the engine would encode only the first.
    image = Image.blend(image, Image.frombytes("RGB", image.size, draws.randbytes(3 * width * height)), 0.1)
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def _asking(image: Any) -> list[dict[str, Any]]:
    parts = [{"type": "image", "image": image}, {"type": "text", "text": _QUESTION}]
    return [{"role": "user", "content": parts}]


class _Transformers:
    """With its default attention and processor, and as many threads as the engine."""

    def __init__(self, llm: CompiledLLM) -> None:
        from transformers import AutoProcessor

        self._config, self._device = llm.config.model_config, llm.config.device_config.device
        self.processor = AutoProcessor.from_pretrained(self._config.model, revision=self._config.revision)
        # Without instructions for it, bf16 is many times slower.
        self.dtypes = [torch.float32, *[torch.bfloat16] * (self._device == "cuda" or has_bfloat_dots())]
        self._model: Any = None

    def load(self, dtype: torch.dtype) -> None:
        from transformers import AutoModelForImageTextToText

        if self._model is None or self._model.dtype != dtype:
            self._model = AutoModelForImageTextToText.from_pretrained(
                self._config.model, revision=self._config.revision, dtype=dtype
            ).to(self._device)

    def trial(self, dtype: torch.dtype, file: bytes, clock: Callable[[], float]) -> float:
        self.load(dtype)
        inputs = self.inputs(file)
        for _ in self.dtypes:  # If there is a choice, the first run only warms up.
            start = clock()
            self.first_token(inputs)
        return clock() - start

    def inputs(self, file: bytes) -> Any:
        image = Image.open(io.BytesIO(file)).convert("RGB")
        text = self.processor.apply_chat_template(_asking(image), add_generation_prompt=True)
        bos, options = self.processor.tokenizer.bos_token, self._config.mm_processor_kwargs
        options = {"add_special_tokens": not (bos and text.startswith(bos)), **options}
        return self.processor(text=[text], images=[image], return_tensors="pt", **options).to(self._device)

    @torch.inference_mode()
    def first_token(self, inputs: Any) -> int:
        return int(self._model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1])
