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

    def layer_op(self, name: str, custom_op: str | None = None) -> Op:
        """The kernel if `custom_ops` enables it, else plain PyTorch that the compiler can see into."""
        return self.kernel(name) if (custom_op or name) in self.custom_ops else getattr(reference, name)
