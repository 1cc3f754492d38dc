"""GPTQ, AWQ and FP8 copies of a checkpoint, written in plain loops from the formats' descriptions."""

import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.support.checkpoints import edited_copy


def converted(source, folder, declaration, convert):
    """Returns the copy, and a checkpoint of what it stands for. `convert` does so for a layer."""
    stored, plain = {}, {}
    for name, tensor in load_file(Path(source, "model.safetensors")).items():
        if name.endswith("_proj.weight"):
            parts, plain[name] = convert(name, tensor.float())
            stored |= {name.removesuffix("weight") + key: part.contiguous() for key, part in parts.items()}
        else:
            stored[name], plain[name] = tensor, tensor.float()
    model = edited_copy(source, folder / "model", lambda config: config | declaration, lambda _: stored)
    return model, edited_copy(source, folder / "plain", tensors=lambda _: plain)


def words(fields, bits, less=0):
    """Each row as one stream of bits, with `less` taken from all fields of a word at once."""
    rows, ones = [], sum(less << shift for shift in range(0, 32, bits))
    for row in fields.long().tolist():
        stream = sum(field << bits * place for place, field in enumerate(row))
        rows.append([((stream >> shift) - ones) & 0xFFFFFFFF for shift in range(0, bits * len(row), 32)])
    return torch.tensor(rows).to(torch.int32)


def rounded(weight, bits, groups, symmetric):
    """`groups` has each input's. Gives codes, scales and zero points, and the weight that they stand for."""
    low = torch.stack([weight[:, groups == each].amin(1) for each in groups.unique()], 1)
    high = torch.stack([weight[:, groups == each].amax(1) for each in groups.unique()], 1)
    scales = ((high - low) / (2**bits - 1)).half()
    zeros = (
        torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, 2**bits - 1)
    )
    if not symmetric and bits != 3:
        zeros[1, 0] = 0
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups]


def gptq(bits=4, group_size=32, sym=False, checkpoint_format="gptq", order_by=None):
    """The layers to whose names `order_by` gives equal values have one activation order."""

    def convert(name, weight):
        groups = torch.arange(weight.shape[1]) // (group_size if group_size > 0 else weight.shape[1])
        if order_by:
            generator = torch.Generator().manual_seed(zlib.crc32(order_by(name).encode()))
            groups = groups[torch.randperm(len(groups), generator=generator)]
        codes, scales, zeros, plain = rounded(weight, bits, groups, sym)
        less = int(checkpoint_format == "gptq")
        packed_zeros = words((zeros.T - less) % 8, 3) if bits == 3 else words(zeros.T, bits, less)
        return {
            "qweight": words(codes, bits).T,
            "qzeros": packed_zeros,
            "scales": scales.T,
            "g_idx": groups.int(),
        }, plain

    settings = {"bits": bits, "group_size": group_size, "sym": sym, "checkpoint_format": checkpoint_format}
    return {"quantization_config": {"quant_method": "gptq", "desc_act": bool(order_by), **settings}}, convert


def awq():
    def interleaved(fields):
        return words(fields.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def convert(_, weight):
        codes, scales, zeros, plain = rounded(weight, 4, torch.arange(weight.shape[1]) // 64, False)
        return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}, plain

    return {
        "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}
    }, convert


def fp8(declaration, key, block, shape=lambda scales: scales):
    """A `block` size of 0 takes all."""

    def convert(_, weight):
        rows, columns = (size or whole for size, whole in zip(block, weight.shape, strict=True))
        scales = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0] / 448
        each = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[
            : len(weight), : weight.shape[1]
        ]
        codes = (weight / each).to(torch.float8_e4m3fn)
        return {"weight": codes, key: shape(scales), "input_scale": torch.tensor(0.1)}, codes.float() * each

    return declaration, convert
