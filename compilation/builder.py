"""Mode 3 on a cache miss: trace, run the passes, split, and compile each distinct piece."""

import dataclasses
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor, fx

from compilation import torch_internals
from compilation.cache.dependencies import find_dependencies
from compilation.config import CompilationConfig
from compilation.direct import direct_source
from compilation.dump import Dump
from compilation.errors import CompilationError, UnprovenGuardError
from compilation.inductor import compile_piece, inductor_settings
from compilation.passes import GraphPass, PassContext
from compilation.passes.checking import run_pass
from compilation.piece_code import PieceCode
from compilation.program import InputName, StoredProgram, Variant
from compilation.progress import progress
from compilation.report import CompileReport
from compilation.shapes import Dim, SymbolicSizes
from compilation.splitting import Piece, SplitGraph, split_graph
from compilation.stages import Stages
from compilation.storable import CodeCollector
from compilation.tracing import Lowered, Traceable, trace_to_aten

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class ProgramBuilder:
    target: Traceable
    config: CompilationConfig
    passes: Sequence[GraphPass]
    context: PassContext
    dump: Dump
    report: CompileReport
    # Packages whose source or version the cache key holds.
    keyed_packages: Collection[str]

    def build(self, folder: Path) -> None:
        _check_ops_exist(self.config.splitting_ops or ())
        logger.info("Tracing the model.")
        with self.report.timing("trace"):
            use_inductor = self.config.backend == "inductor"
            settings = inductor_settings(self.config, self.context.device) if use_inductor else None
            # These take seconds, in which the weights can load.
            torch_internals.import_dynamo()
            if use_inductor and not self._may_write_directly():
                torch_internals.import_inductor()
        with self.report.timing("weights"):
            self.target.wait_until_idle()
        with self.report.timing("trace"):
            module, inputs, sizes, source_files = lowered = trace_to_aten(self.target, self.dump)
        with torch_internals.sizes_may_be_one():
            stages = None
            if self.dump.folder:
                with self.report.timing("dump"):
                    stages = Stages(
                        self.dump, lowered, self.config.all_splitting_ops(), self.target.shown_names()
                    )
            matches = {each.name: self._run_pass(each, lowered, stages) for each in self.passes}
            with self.report.timing("passes"):
                dependencies = find_dependencies(module.graph, source_files, self.keyed_packages)
                constants = _lift_constants(module)
                inputs += [InputName("constant", name) for name in constants]
                split = split_graph(module.graph, self.config.all_splitting_ops())
                if stages:
                    stages.add_split(split, inputs)
            with self.report.timing("compile"):
                collector = CodeCollector(constants)
                code = list(self._compile(split, sizes, settings, collector, stages))
                collector.build_kernels(folder, settings or {})
        if stages:
            stages.finish()
        split_ops = [index for index, piece in enumerate(split.pieces) if piece.is_split_op]
        StoredProgram(
            inputs=inputs,
            calls=split.calls,
            output=split.output,
            token_argument=self.target.dims.index(self.target.tokens),
            code=code,
            ungraphed=sorted({*split_ops, *self._pieces_of_other_dims(split, sizes)}),
            split_ops=split_ops,
            pass_matches=matches,
            dependencies=dependencies,
        ).save(folder, collector.constants)

    def _run_pass(self, graph_pass: GraphPass, lowered: Lowered, stages: Stages | None) -> int:
        with self.report.timing("passes"):
            matches = run_pass(graph_pass, lowered.module, self.context, lowered.sizes)
        if stages:
            with self.report.timing("dump"):
                stages.after_pass(graph_pass, matches, self.context)
        return matches

    def _may_write_directly(self) -> bool:
        """Whoever sets Inductor's options or hooks expects every piece to go through it."""
        config = self.config
        return self.context.device.type == "cpu" and not (
            config.inductor_compile_config or config.inductor_passes
        )

    def _ranges(self) -> list[tuple[int, int]]:
        tokens = self.target.tokens
        ends = sorted({end for end in self.config.compile_ranges_endpoints or () if end < tokens.high})
        starts = [tokens.low, *(end + 1 for end in ends)]
        return [
            *((size, size) for size in self.config.static_sizes()),
            *zip(starts, [*ends, tokens.high], strict=True),
        ]

    def _compile(
        self,
        split: SplitGraph,
        traced_sizes: SymbolicSizes,
        settings: dict[str, object] | None,
        collector: CodeCollector,
        stages: Stages | None,
    ) -> Iterator[list[Variant]]:
        ranges = self._ranges()
        total = 0 if settings is None else len(ranges) * sum(not piece.is_split_op for piece in split.pieces)
        with progress(None, "Compiling pieces", "piece", total=total, shown=None if total else False) as bar:
            for index, piece in enumerate(split.pieces):
                if settings is None or piece.is_split_op:
                    source = f"{piece.source()}\n\ndef call(inputs):\n    return forward(None, *inputs)\n"
                    yield [Variant(1, self.target.tokens.high, PieceCode("python", source))]
                    continue
                if self._may_write_directly() and (direct := direct_source(piece.graph)):
                    low, high = self.target.tokens.low, self.target.tokens.high
                    if stages:
                        stages.add_code(index, piece, low, high, direct, {}, writer="direct")
                    self.report.compilations += 1
                    bar.update(len(ranges))
                    yield [Variant(low, high, PieceCode("python", direct))]
                    continue
                variants = []
                for bounds in ranges:
                    parts = self._compile_range(piece, traced_sizes, *bounds, settings)
                    for low, high, output, comments in parts:
                        if stages:
                            stages.add_code(index, piece, low, high, output.source, comments)
                        variants.append(Variant(low, high, collector.add(output, self.context.device)))
                    bar.update()
                yield variants

    def _compile_range(
        self, piece: Piece, traced_sizes: SymbolicSizes, low: int, high: int, settings: Mapping[str, object]
    ) -> Iterator[tuple[int, int, torch_internals.InductorOutput, Mapping[str, str]]]:
        """With each output come the comments on its C++ kernels, if a dump needs them."""
        hints = self.target.hints()
        hint = min(max(hints.pop(self.target.tokens), low), high)
        tokens = dataclasses.replace(self.target.tokens, low=low, high=high)
        sizes = SymbolicSizes({tokens: hint, **hints})
        with ExitStack() as stack:
            comments = stack.enter_context(torch_internals.cpp_kernel_comments()) if self.dump.folder else {}
            output = compile_piece(piece, traced_sizes, sizes, settings)
        self.report.compilations += 1
        proven = _proven_part(sizes, tokens, hint)
        yield proven.low, proven.high, output, comments
        for rest_low, rest_high in ((low, proven.low - 1), (proven.high + 1, high)):
            if rest_low <= rest_high:
                yield from self._compile_range(piece, traced_sizes, rest_low, rest_high, settings)

    def _pieces_of_other_dims(self, split: SplitGraph, sizes: SymbolicSizes) -> Iterator[int]:
        """A piecewise graph is chosen by the token count alone, so it can hold no other varying size."""
        tokens = self.target.tokens.name  # tracing may have narrowed its bounds
        varying = {symbol for symbol, dim in sizes.dims.items() if dim.name != tokens and dim.per_step}
        for index, piece in enumerate(split.pieces):
            for value in piece.input_values():
                numbers = value.shape if isinstance(value, Tensor) else [value]
                if any(torch_internals.expression(number).free_symbols & varying for number in numbers):
                    yield index


def _proven_part(sizes: SymbolicSizes, tokens: Dim, hint: int) -> Dim:
    """Inductor sets apart the size 1, for its strides, and sizes too large for 32-bit indices."""
    try:
        sizes.prove_guards("Inductor", narrowed=tokens)
    except UnprovenGuardError as error:
        size = error.sizes.get(tokens.name, hint)
        if size > hint:
            return _proven_part(sizes, dataclasses.replace(tokens, high=size - 1), hint)
        if size == 1 < hint:
            return _proven_part(sizes, dataclasses.replace(tokens, low=2), hint)
        raise
    return tokens


def _lift_constants(module: fx.GraphModule) -> dict[str, Tensor]:
    """Makes them the graph's last inputs."""
    graph = module.graph
    constants: dict[str, Tensor] = {}
    for node in graph.find_nodes(op="get_attr"):
        value = getattr(module, node.target)
        if not isinstance(value, Tensor):
            raise CompilationError("Mode 3 cannot compile a model with control-flow ops; use mode 1 or 2.")
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            placeholder = graph.placeholder(f"constant_{len(constants)}")
        placeholder.meta = node.meta
        node.replace_all_uses_with(placeholder)
        graph.erase_node(node)
        constants[placeholder.name] = value
    return constants


def _check_ops_exist(names: Collection[str]) -> None:
    for name in names:
        namespace, _, op = name.partition("::")
        if not hasattr(getattr(torch.ops, namespace), op):
            raise CompilationError(f"splitting_ops: there is no op {name}")
