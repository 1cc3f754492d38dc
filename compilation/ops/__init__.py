"""The ops that models call and passes produce: schema, fake and PyTorch reference of each."""

from compilation.ops.op_set import OpSet
from compilation.ops.registry import NAMESPACE, find_kernel, register_kernel

__all__ = ["NAMESPACE", "OpSet", "find_kernel", "register_kernel"]
