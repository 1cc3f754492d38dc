"""The weight layout of `fused_linear`: [parts, panels, K, width].

A panel holds `width` output features, so a kernel reads it front to back. Each part (gate and up, say) is
padded to whole panels. bf16 weights have layouts of their own, in `bfloat`. On a GPU the weight stays as the
checkpoint has it, [parts * features, K].
"""

from torch import Tensor


def packed_shape(parts: int, part_features: int, in_features: int, width: int) -> tuple[int, int, int, int]:
    return parts, -(-part_features // width), in_features, width


def count_parts(weight: Tensor, part_features: int) -> int:
    return len(weight) // part_features if weight.ndim == 2 else len(weight)


def write_rows(rows: Tensor, packed: Tensor, first: int, part_features: int) -> None:
    """Writes the features from `first` on, without a temporary of their size. Others keep their values."""
    width = packed.shape[-1]
    while len(rows):
        part, feature = divmod(first, part_features)
        panel, offset = divmod(feature, width)
        count = min(len(rows), part_features - feature)
        if offset == 0 and count >= width:
            count -= count % width
            _pack_panels(rows[:count], packed[part, panel : panel + count // width])
        else:
            count = min(count, width - offset)
            target = packed[part, panel : panel + 1]
            merged = unpack_weight(target[None], width).clone()
            merged[offset : offset + count] = rows[:count]
            merged[part_features - panel * width :] = 0
            _pack_panels(merged, target)
        rows, first = rows[count:], first + count


def _pack_panels(rows: Tensor, panels: Tensor) -> None:
    panels.copy_(rows.unflatten(0, (len(panels), -1)).transpose(1, 2))


def unpack_weight(packed: Tensor, part_features: int) -> Tensor:
    return packed.transpose(2, 3).flatten(1, 2)[:, :part_features].flatten(0, 1)
