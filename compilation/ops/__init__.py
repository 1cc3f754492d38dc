"""The ops that models call and passes produce: schema, fake and PyTorch reference of each."""

from compilation.ops import encoder as encoder
from compilation.ops import recurrent as recurrent
from compilation.ops.op_set import OpSet
from compilation.ops.registry import NAMESPACE, define_op, find_kernel, register_kernel

__all__ = ["NAMESPACE", "OpSet", "define_op", "find_kernel", "register_kernel"]
