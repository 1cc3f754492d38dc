"""Which passes a config asks for, in the order in which they run."""

from compilation.config import CompilationConfig
from compilation.errors import CompilationError
from compilation.inductor import import_object
from compilation.passes import fusions, matmuls
from compilation.passes.base import GraphPass
from compilation.passes.noops import EliminateNoops

# A pattern comes before those that it contains.
_BUILT_IN: tuple[GraphPass, ...] = (
    EliminateNoops(),
    fusions.FuseAddRMSNorm(),
    fusions.FuseSiluMul(),
    fusions.FuseGeluMul(),
    fusions.FuseQKNormRopeKVCache(),
    fusions.FuseRopeKVCache(),
)
# After the user's, which then meet each step of the maths as an op of its own.
_LAST: tuple[GraphPass, ...] = (
    fusions.FuseRMSNorm(),
    matmuls.FuseLoraMatmul(),
    matmuls.FuseActivationMatmul(),
    matmuls.FuseResidualMatmul(),
    matmuls.FuseNormQuant(),
    matmuls.FuseActQuant(),
    matmuls.FuseNormMatmul(),
    matmuls.FuseEmbedding(),
    matmuls.FuseLastLayerNorm(),
    matmuls.DropUnsampledRows(),
    matmuls.TuneKernels(),
)


def select_passes(config: CompilationConfig) -> list[GraphPass]:
    passes = [graph_pass for graph_pass in _BUILT_IN if getattr(config.pass_config, graph_pass.name)]
    for path in config.custom_passes:
        found = import_object(path, "custom_passes")
        custom = found() if isinstance(found, type) else found
        if not isinstance(custom, GraphPass):
            raise CompilationError(f"custom_passes: {path} is not a GraphPass or PatternPass")
        if any(custom.name == other.name for other in (*_BUILT_IN, *passes, *_LAST)):
            raise CompilationError(f"custom_passes: there is already a pass named {custom.name}")
        passes.append(custom)
    return passes + [graph_pass for graph_pass in _LAST if getattr(config.pass_config, graph_pass.name)]
