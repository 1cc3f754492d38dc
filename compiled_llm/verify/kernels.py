"""Swaps kernels for their references as the compiled code calls them, so that nothing is compiled again."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from compilation.ops import NAMESPACE, find_kernel
from compilation.ops.registry import REFERENCE
from compilation.torch_internals import OpInterceptor, OpOverload, schema, tree_map_only


class ReferenceKernels(OpInterceptor):
    """The ops named in `kept` still run their kernels."""

    def __init__(self, kept: Collection[str] = ()) -> None:
        super().__init__()
        self._kept = kept
        # The backend of each op that was swapped, in the order of first use.
        self.swapped: dict[str, str] = {}

    def intercept(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        namespace, _, name = schema(op).name.partition("::")
        backend = schema(op).overload_name
        if namespace != NAMESPACE or not backend or name in self._kept:
            return op(*args, **kwargs)
        self.swapped[name] = backend
        # Compiled code takes the strides of a kernel's result on trust.
        return tree_map_only(Tensor, Tensor.contiguous, find_kernel(name, REFERENCE)(*args, **kwargs))
