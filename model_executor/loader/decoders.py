"""Turns the tensors of a quantized layer in safetensors into our codes and scales. No value changes."""

import torch
from torch import Tensor

from model_executor.checkpoint import CheckpointError
from model_executor.checkpoint.quantization import gptq_sizes
from model_executor.formats.codes import Quantized, QuantizedMatrix, Stack, Transposed
from model_executor.formats.integers import Scheme
from model_executor.loader.files import TensorFiles
from model_executor.loader.stored import FLOAT_DTYPES, ListedLayers, StoredLayers
from model_executor.loader.targets import check_scales

_FLOATS = tuple(FLOAT_DTYPES.values())
# The place in a word of each of the eight features that AWQ packs there.
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)
Shape = tuple[int, ...]


def decode(files: TensorFiles, layers: StoredLayers, name: str, shape: Shape, scheme: Scheme) -> Quantized:
    """`name` and `shape` are those that the weight would have."""
    if scheme.levels == "e2m1":
        return _mxfp4(files, name, shape, scheme)
    if scheme.levels == "e4m3":
        return _fp8(files, name, shape, scheme, layers.block_features_of(name))
    if len(shape) != 2:
        raise CheckpointError(f"{name} is a quantized stack of experts, which only FP8 and MXFP4 can be")
    zeros: Tensor | None
    if isinstance(layers, ListedLayers):
        codes, scales, zeros = _gptq_or_awq(files, layers, name.removesuffix(".weight"), shape, scheme)
    else:
        codes, scales, zeros = _compressed(files, name, shape, scheme)
    if scheme.scaling == "zero":
        assert zeros is not None
        scales = torch.stack([scales, zeros.to(scales.dtype)], dim=-1).flatten(1)
    elif zeros is not None and zeros.any():
        raise CheckpointError(
            f"a zero_point of {name} is not zero, but config.json says that the weights are symmetric"
        )
    order = input_order(files, name, scheme.group)
    if order is not None and len(order) != shape[1]:
        raise CheckpointError(f"the g_idx of {name} has {len(order)} entries for {shape[1]} inputs")
    codes = codes if order is None else codes.index_select(1, order)
    return _checked(
        name, QuantizedMatrix(codes, scales, scheme.group or shape[1], scheme.coding.number, order)
    )


def _checked(name: str, matrix: QuantizedMatrix) -> QuantizedMatrix:
    check_scales(name, matrix)
    return matrix


def input_order(files: TensorFiles, name: str, group: int) -> Tensor | None:
    """With activation order, the inputs of each group, one group after another."""
    spellings = (f"{name}_g_idx", f"{name.removesuffix('.weight')}.g_idx")
    if not group or (stored := next((each for each in spellings if each in files.entries), None)) is None:
        return None
    groups = files.read(stored).flatten().long()
    usual = torch.arange(len(groups)) // group
    if groups.eq(-1).all() or groups.equal(usual):  # compressed-tensors writes -1 for no order
        return None
    rising, order = groups.sort(stable=True)
    if not rising.equal(usual):
        raise CheckpointError(f"{files.place_of(stored)} does not put {group} inputs in each group")
    return order


def _fields(words: Tensor, bits: int, count: int) -> Tensor:
    """In uint8. Each row is one stream of bits, from the lowest of its first word."""
    stream = words.contiguous().view(torch.uint8)
    if bits == 3:  # three bytes hold eight
        triples = stream.unflatten(1, (-1, 3)).int()
        stream = triples[..., 0] | triples[..., 1] << 8 | triples[..., 2] << 16
    shifts = range(0, 24 if bits == 3 else 8, bits)
    fields = [(stream >> shift & 2**bits - 1).to(torch.uint8) for shift in shifts]
    return torch.stack(fields, dim=-1).flatten(1)[:, :count]


def _centred(fields: Tensor, bits: int) -> Tensor:
    return (fields - 2 ** (bits - 1)).view(torch.int8)


def _gptq_or_awq(
    files: TensorFiles, layers: ListedLayers, layer: str, shape: Shape, scheme: Scheme
) -> tuple[Tensor, Tensor, Tensor]:
    (features, depth), bits = shape, gptq_sizes(layer, files.headers)[2]
    groups, is_awq = -(-depth // (scheme.group or depth)), layers.method == "awq"
    packed_shape = (depth, features // 8) if is_awq else (-(-depth * bits // 32), features)
    words = files.checked(f"{layer}.qweight", [torch.int32], packed_shape).T.contiguous()
    zero_words = files.checked(f"{layer}.qzeros", [torch.int32], (groups, -(-features * bits // 32)))
    scales = files.checked(f"{layer}.scales", _FLOATS, (groups, features)).T.to(scheme.dtype)
    if is_awq:
        codes, zeros = (
            torch.stack([(each >> 4 * place & 15).to(torch.uint8) for place in _AWQ_PLACES], dim=1).flatten(
                0, 1
            )
            for each in (words, zero_words.T)
        )
    elif layers.lowers_zeros and bits != 3:
        # Writers took 1 from all fields of a word at once, so a zero point of 0 borrowed from its neighbour.
        ones = sum(1 << shift for shift in range(0, 32, bits))
        codes, zeros = _fields(words, bits, depth), _fields(zero_words + ones, bits, features).T
    else:
        codes, zeros = _fields(words, bits, depth), _fields(zero_words, bits, features).T
        zeros = (zeros + layers.lowers_zeros) & 2**bits - 1
    return _centred(codes, bits), scales, _centred(zeros, bits)


def _compressed(
    files: TensorFiles, name: str, shape: Shape, scheme: Scheme
) -> tuple[Tensor, Tensor, Tensor | None]:
    (features, depth), bits = shape, scheme.bits
    by_group = (features, -(-depth // (scheme.group or depth)))
    shapes = [by_group, *([] if scheme.group else [(), (1,)])]
    scales = files.checked(f"{name}_scale", _FLOATS, *shapes).float().expand(by_group)
    zeros = None
    if (stored := f"{name}_zero_point") in files.entries or scheme.scaling == "zero":
        zeros = files.checked(stored, None, *shapes, packed := (-(-features * bits // 32), by_group[1]))
        if zeros.dtype == torch.int32 and zeros.shape == packed:
            zeros = _centred(_fields(zeros.T, bits, features), bits).T
        zeros = zeros.float().expand(by_group)
    if f"{name}_packed" in files.entries:
        if name in files.entries:
            raise CheckpointError(f"{files.place_of(name)} is stored twice: also as {name}_packed")
        words = files.checked(f"{name}_packed", [torch.int32], (features, -(-depth * bits // 32)))
        return _centred(_fields(words, bits, depth), bits), scales, zeros
    codes = _codes(files, name, torch.int8, shape)
    if bits == 4 and not -8 <= codes.min() <= codes.max() < 8:
        raise CheckpointError(f"{files.place_of(name)} has codes that do not fit 4 bits")
    return codes, scales, zeros


def _codes(files: TensorFiles, name: str, dtype: torch.dtype, shape: Shape) -> Tensor:
    codes = files.checked(name, [dtype, *_FLOATS], shape)
    if codes.dtype != dtype:
        raise CheckpointError(
            f"{files.place_of(name)} has scales but is still {codes.dtype}; save the model compressed"
        )
    return codes.view(torch.int8)


def _fp8(files: TensorFiles, name: str, shape: Shape, scheme: Scheme, block_features: int) -> Quantized:
    """Despite its name, weight_scale_inv multiplies the codes too."""
    *stack, features, depth = shape
    codes, group = _codes(files, name, torch.float8_e4m3fn, shape), scheme.group or depth
    if (codes & 127).max() == 127:
        raise CheckpointError(f"{files.place_of(name)} holds NaN or infinity")
    rows, columns = -(-features // block_features), -(-depth // group)
    shapes: list[Shape] = [(rows, columns), (rows, 1, columns, 1)]
    shapes += [] if scheme.group else [(features,), (), (1,), (1, 1)]
    stored = f"{name}_scale_inv" if f"{name}_scale_inv" in files.entries else f"{name}_scale"
    scales = files.checked(stored, [*_FLOATS, torch.float8_e8m0fnu], *((*stack, *each) for each in shapes))
    scales = scales.float().reshape(*stack, -1, columns)
    repeats = features if scales.shape[-2] == 1 else 1 if scales.shape[-2] == features else block_features
    scales = scales.repeat_interleave(repeats, dim=-2)[..., :features, :]

    def matrix(*index: int) -> QuantizedMatrix:
        return _checked(stored, QuantizedMatrix(codes[index], scales[index], group, scheme.coding.number))

    return Stack(shape, matrix) if stack else matrix()


def _mxfp4(files: TensorFiles, name: str, shape: Shape, scheme: Scheme) -> Stack:
    """gpt-oss's experts, whose weights would be [experts, inputs, outputs]."""
    experts, depth, features = shape
    by_block = (experts, features, depth // scheme.group)
    blocks = files.checked(f"{name}_blocks", [torch.uint8], (*by_block, scheme.group // 2))
    scales = files.checked(f"{name}_scales", [torch.uint8], by_block)

    def matrix(expert: int) -> Transposed:
        codes = _centred(_fields(blocks[expert].flatten(1), 4, depth), 4)
        return _checked(
            f"{name}_scales", QuantizedMatrix(codes, scales[expert], scheme.group, scheme.coding.number)
        ).T

    return Stack(shape, matrix)
