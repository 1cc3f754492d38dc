"""The implementations that one engine uses."""

from collections.abc import Collection
from dataclasses import dataclass

from compilation.ops import reference
from compilation.ops.registry import REFERENCE, Op, find_kernel


@dataclass(frozen=True)
class OpSet:
    """Layers and patterns both take their ops from here, so a pattern matches whichever form is in use."""

    backend: str = REFERENCE
    attention_backend: str = REFERENCE
    custom_ops: Collection[str] = ()
    # Features per panel of a packed weight; None where weights keep the checkpoint's layout.
    panel_width: int | None = None

    def kernel(self, name: str) -> Op:
        """The op as one opaque call."""
        return find_kernel(name, self.attention_backend if name == "paged_attention" else self.backend)

    def layer_op(self, name: str) -> Op:
        """The kernel if `custom_ops` enables it, else plain PyTorch that the compiler can see into."""
        return self.kernel(name) if name in self.custom_ops else getattr(reference, name)

    def gate_op(self, activation: str) -> Op:
        """As `layer_op`, for the one op that `custom_ops` knows by two names."""
        enabled = ("silu_and_mul" if activation == "silu" else "gelu_and_mul") in self.custom_ops
        return self.kernel("gated_activation") if enabled else reference.gated_activation
