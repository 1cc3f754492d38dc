"""Builds the Triton kernels for GPUs that are not there, and prints what was built as JSON.

    TRITON_INTERPRET=0 python -m tests.support.triton_builds \\
        '[{"arch": 80, "dtype": "bfloat16", "head_size": 128}]'

The real launchers run, on CPU tensors, and Triton specialises each launch as it would on a device. Only the
last step, loading and starting the binary, is left out.
"""

import functools
import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from compilation.ops.packing import packed_shape
from compilation.ops.quantized import SCALE_BYTES, Coding, count_words
from model_executor.kernels.triton import attention, linear, quantized, sampling, tuning
from tests.support.kernel_cases import EPS, Target, merged_projection, norm_weight, rotary_inputs
from tests.support.recurrent_cases import FULL_SIZE_SCANS, conv_inputs, scan_inputs
from tests.support.triton_linear_cases import linear_inputs

# (tokens, sequences). Triton would specialise on 1 and on multiples of 16.
WARM_UP_STEPS = [(1, 1), (2, 1), (64, 1)]
LATER_STEPS = [(2, 2), (16, 16), (17, 17), (256, 256), (8, 5), (33, 16), (512, 256)]
HEADS, KV_HEADS = 32, 8
# Of a multiprocessor. sm_86 has the least of any supported GPU.
SHARED_BYTES = {80: 164 << 10, 86: 100 << 10, 89: 100 << 10, 90: 228 << 10}


class AbsentGpu:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, arch):
        self.arch = arch

    def get_current_device(self):
        return self.arch  # Triton keeps a target and its binaries for each device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)


def integers(dtype, offset, *shape):
    """Zeros at an address that moves with the batch, like a slice of a staging buffer."""
    return torch.zeros(offset + torch.Size(shape).numel(), dtype=dtype)[offset:].view(shape)


def launch_every_kernel(target, tokens, sequences, head_size, window=0, softcap=0.0):
    query, key, value = merged_projection(target, tokens, HEADS, KV_HEADS, head_size)
    caches = target.randn(2, 4, 16, KV_HEADS, head_size).unbind()
    positions = slots = integers(torch.int64, tokens, tokens)
    _, cos_sin = rotary_inputs(target, tokens, head_size)
    hidden = target.randn(tokens, HEADS * head_size)
    weight, head_weight = norm_weight(target, HEADS * head_size), norm_weight(target, head_size)

    target.kernel("rms_norm")(hidden, weight, EPS)
    target.kernel("rms_norm")(query, head_weight, EPS)
    target.kernel("add_rms_norm")(hidden, hidden, weight, EPS)
    for activation in ("silu", "gelu_tanh"):
        target.kernel("gated_activation")(hidden, activation)
    target.kernel("rotary_embedding")(query, positions, cos_sin[:, : head_size // 2])
    target.kernel("write_kv_cache")(key, value, *caches, slots)
    for norm in (None, head_weight):
        target.kernel("rope_and_cache")(
            query, key, value, positions, cos_sin, *caches, slots, norm, norm, EPS
        )
    # The sizes of Qwen3-30B-A3B. Nothing runs, so the weights are never touched and take no memory.
    experts = hidden.new_empty(128, 2 * 768, 2048), hidden.new_empty(128, 2048, 768)
    routed = target.randn(tokens, 2048), target.randn(tokens, 128)
    target.kernel("mixture_of_experts")(*routed, *experts, 8, True, "silu")
    attend(target, query, caches, sequences, window, softcap)


def launch_on_another_cache(target, tokens, sequences, head_size, cache_dtype):
    query, key, value = merged_projection(target, tokens, HEADS, KV_HEADS, head_size)
    stored = head_size + SCALE_BYTES * cache_dtype.endswith("int8")
    caches = torch.zeros(2, 4, 16, KV_HEADS, stored, dtype=getattr(torch, cache_dtype)).unbind()
    slots = integers(torch.int64, tokens, tokens)
    _, cos_sin = rotary_inputs(target, tokens, head_size)
    target.kernel("write_kv_cache")(key, value, *caches, slots)
    target.kernel("rope_and_cache")(query, key, value, slots, cos_sin, *caches, slots, None, None, EPS)
    attend(target, query, caches, sequences)


def quantized_matrix(parts, features, depth, *stack, bits, group, scale_dtype):
    words = packed_shape(parts, features, count_words(depth, bits), 32)
    scales = packed_shape(parts, features, Coding.of(bits).count_scales(depth, group), 32)
    return (
        torch.empty(*stack, *words, dtype=torch.int32),
        torch.empty(*stack, *scales, dtype=getattr(torch, scale_dtype)),
    )


def launch_quantized(target, tokens, sequences, bits, group, scale_dtype):
    matrix = functools.partial(quantized_matrix, bits=bits, group=group, scale_dtype=scale_dtype)
    x, weight = target.randn(tokens, 2048), matrix(1, 2048, 2048)
    # FP8 weights take no int8 rows.
    for rows in [x, target.kernel("quantize_activations")(x)][: 1 if Coding.of(bits).levels == "e4m3" else 2]:
        target.kernel("quantized_linear")(rows, *weight, target.randn(2048), 2048, bits, group)
    target.kernel("quantized_rows")(*weight, integers(torch.int64, tokens, tokens), 2048, bits, group)
    experts = *matrix(2, 768, 2048, 128), *matrix(1, 2048, 768, 128)
    target.kernel("quantized_experts")(
        x, target.randn(tokens, 128), *experts, 768, bits, group, 8, True, "silu"
    )


def launch_fp8(target, tokens, sequences):
    bits = Coding(8, "e4m3", fp8_rows=True).number
    weight = quantized_matrix(1, 2048, 2048, bits=bits, group=128, scale_dtype="float32")
    target.kernel("quantized_linear")(target.randn(tokens, 2048), *weight, None, 2048, bits, 128)


def launch_imported_attention(target, tokens, sequences, head_size, value_size, cache_dtype):
    """With every option on, which takes the most registers."""
    query, key, value = merged_projection(target, tokens, HEADS, KV_HEADS, head_size, value_size)
    dtype = getattr(torch, cache_dtype)
    extra = SCALE_BYTES * (dtype == torch.int8)
    caches = [torch.zeros(4, 16, KV_HEADS, size + extra, dtype=dtype) for size in (head_size, value_size)]
    slots = integers(torch.int64, tokens, tokens)
    _, cos_sin = rotary_inputs(target, tokens, head_size // 2)
    norm, by_head = norm_weight(target, head_size), torch.ones(HEADS)
    target.kernel("write_kv_cache")(key, value, *caches, slots)
    target.kernel("rotary_embedding")(query, slots, cos_sin, False, head_size // 2)
    target.kernel("rope_and_cache")(
        query, key, value, slots, cos_sin, *caches, slots, norm, norm, EPS, True, head_size // 2
    )
    attend(target, query, caches, sequences, 4096, 50.0, 8192, by_head, by_head)


def launch_imported_experts(target, tokens, sequences):
    for activation in ("gelu", "relu", "relu2"):
        target.kernel("gated_activation")(target.randn(tokens, 2048), activation)
    ids, plain = integers(torch.int64, tokens, tokens, 4), torch.empty(32, 2880, 2880, dtype=target.dtype)
    words, scales = quantized_matrix(1, 2880, 2880, 32, bits=4, group=32, scale_dtype="float16")
    for x in target.randn(tokens, 1, 2880), target.randn(tokens, 4, 2880):
        target.kernel("routed_linear")(x, ids, plain, 2880)
        target.kernel("routed_linear")(x, ids, words, 2880, scales, 4, 32)


def launch_linear(target, tokens, sequences, norm, gated):
    """The matmuls of a layer. Few features make the same code as many."""
    mlp = {"parts": 2, "activation": "silu"} if gated else {"activation": "gelu_tanh", "bias": True}
    for fusion in {"norm": norm}, {"norm": norm, **mlp}, {"residual": True}:
        arguments, options = linear_inputs(target, tokens, 64, 4096 if gated else 1600, **fusion)
        target.kernel("fused_linear")(*arguments, **options)


def launch_sampler(target, tokens, sequences, vocab_size):
    plan, counts = torch.zeros(64 + tokens, dtype=torch.int32), torch.empty(2, vocab_size, dtype=torch.int32)
    sampling.sample(torch.empty(sequences, vocab_size), plan, counts, *torch.zeros(2, 256, dtype=torch.int64))


def launch_latent_attention(target, tokens, sequences):
    """At DeepSeek's sizes."""
    caches = target.randn(4, 16, 1, 64), target.randn(4, 16, 1, 512)
    latent = target.randn(tokens, HEADS, 512)
    attend(target, target.randn(tokens, HEADS, 64), caches, sequences, 0, 0.0, 0, None, None, latent)


def launch_looking_ahead(target, tokens, sequences):
    """At Gemma 3's sizes."""
    caches, ahead = (target.randn(4, 16, 4, 256),) * 2, torch.zeros(tokens, dtype=torch.int32)
    attend(target, target.randn(tokens, HEADS, 256), caches, sequences, 1024, 0.0, 0, None, None, None, ahead)


def launch_encoder(target, tokens, sequences):
    starts = integers(torch.int32, tokens, sequences + 1)
    for size, window, bias in ((32, 0, None), (64, 65, None), (64, 0, torch.zeros(12, 257)), (256, 0, None)):
        heads = target.randn(tokens, 36, size).split(12, 1)
        target.kernel("encoder_attention")(*heads, bias, starts, target.randn(tokens, 12, size), 0.1, window)


def launch_recurrent(target, tokens, sequences):
    shapes = [
        (torch.int32, sequences, 1),
        (torch.int64, tokens),
        (torch.int32, sequences + 1),
        (torch.int32, sequences),
    ]
    step = [integers(dtype, tokens, *shape) for dtype, *shape in shapes]
    inputs, history = conv_inputs(target, tokens, 8192, 4)
    target.kernel("conv")(
        inputs[0].contiguous(), *inputs[1:], history, *step, target.randn(tokens, 8192), "silu", 1
    )
    for sizes in FULL_SIZE_SCANS.values():
        (query, key, value, *gates), states = scan_inputs(target, tokens, **sizes)
        value = value.contiguous()
        target.kernel("scan")(query, key, value, *gates, states, *step, value.clone(), 0.1, "delta" in sizes)


def launch_candidates(target, tokens, sequences):
    """Every tile that tuning would try. They do not depend on the step."""
    if (tokens, sequences) != WARM_UP_STEPS[0]:
        return
    matmuls = [linear.Matmul(rows, target.dtype, 64, 4096, gated=True) for rows in linear.ROW_TILES]
    heads = [
        attention.Heads(like_decode, target.dtype, target.dtype, 128, 4) for like_decode in (True, False)
    ]
    works = [tuning.LinearWork(each, False) for each in matmuls] + [
        tuning.AttentionWork(each, 8, 16) for each in heads
    ]
    for work in works:
        for tiling, run in work.trial(torch.device("cpu")).candidates.items():
            if tiling is not None:
                run(0)


def attend(target, query, caches, sequences, window=0, softcap=0.0, *more):
    tokens = len(query)
    shapes = [(sequences, 512), (sequences + 1,), (sequences,)]
    metadata = [integers(torch.int32, tokens, *shape) for shape in shapes]
    out = query.new_empty(tokens, HEADS, caches[1].shape[3] - SCALE_BYTES * (caches[1].element_size() == 1))
    target.kernel("paged_attention")(query, *caches, *metadata, out, 0.1, window, softcap, *more)


def describe(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "constants": {
            kernel.src.fn.arg_names[path[0]]: value
            for path, value in kernel.src.constants.items()
            if isinstance(value, int)
        },
        "arch": int(re.search(r"\.target sm_(\d+)", ptx)[1]),
        "shared_bytes": kernel.metadata.shared,
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "has_int8_input": ".s8.s8" in ptx,
        "multiplies_fp8": ".e4m3.e4m3" in ptx,
        "uses_tensor_cores": "mma." in ptx,
        "waits_for_the_last_kernel": "griddepcontrol.wait" in ptx,
        "starts_early": kernel.metadata.launch_pdl,
        "leaves_matmuls_pending": bool(re.search(r"wgmma\.wait_group\.sync\.aligned\s+[1-9]", ptx)),
    }


LAUNCHERS = {
    "plain": launch_every_kernel,
    "linear": launch_linear,
    "candidates": launch_candidates,
    "sampler": launch_sampler,
    "cache": launch_on_another_cache,
    "quantized": launch_quantized,
    "fp8": launch_fp8,
    "imported_attention": launch_imported_attention,
    "imported_experts": launch_imported_experts,
    "latent": launch_latent_attention,
    "encoder": launch_encoder,
    "ahead": launch_looking_ahead,
    "recurrent": launch_recurrent,
}


def build(arch, dtype, kind="plain", **shape):
    triton.runtime.driver.set_active(AbsentGpu(arch))
    quantized.has_wgmma = lambda device: arch == 90
    attention.shared_bytes_per_processor = lambda device: SHARED_BYTES[arch]
    linear.has_dependent_launch = lambda device: arch == 90
    target = Target("triton", dtype=getattr(torch, dtype))
    kernels = set()
    run = JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernels.add(run(self, *args, warmup=True, **kwargs))

    JITFunction.run = compile_only
    for step in WARM_UP_STEPS:
        LAUNCHERS[kind](target, *step, **shape)
    warmed_up = set(kernels)
    for step in LATER_STEPS:
        LAUNCHERS[kind](target, *step, **shape)
    JITFunction.run = run
    return [describe(kernel) | {"after_warm_up": kernel not in warmed_up} for kernel in kernels]


if __name__ == "__main__":
    attention.count_processors = quantized.count_processors = lambda device: 132
    print(json.dumps([build(**configuration) for configuration in json.loads(sys.argv[1])]))
