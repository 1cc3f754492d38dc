"""Rewrites of the whole graph, before it is split. Users' passes are written with the same API as ours."""

from compilation.passes.base import GraphPass, PassContext
from compilation.passes.pattern import Pattern, PatternPass

__all__ = ["GraphPass", "PassContext", "Pattern", "PatternPass"]
