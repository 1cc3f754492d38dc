"""Keeps weights in the compile cache as the CPU kernels read them, so that later starts only map them."""

import contextlib
import dataclasses
import functools
import logging
import shutil
import stat
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor

from compilation.cache.entry import UnusableEntryError, checksum
from compilation.cache.factors import library_factors, package_checksum
from compilation.cache.outside_sources import outside_sources
from compilation.cache.store import CompileCache, Place
from compilation.errors import CompilationError
from compilation.program import module_state
from model_executor.checkpoint import Checkpoint
from model_executor.checkpoint.fingerprint import WeightFiles
from model_executor.checkpoint.quantization import declared_quantization
from model_executor.config import RunnerConfig
from model_executor.formats.base import Matrix
from model_executor.layers.context import BuildContext
from model_executor.loader.memory import HugePageAllocator, Image
from model_executor.models.base import CausalLM
from model_executor.models.registry import read_config
from model_executor.platforms import file_systems, numa
from model_executor.platforms.huge_pages import mapping_loses_huge_pages

logger = logging.getLogger(__name__)

# Less than this is packed in about the time that the cache takes to find it.
_LEAST_STORED_BYTES = 32 << 20
_IMAGE, _REST = "weights.bin", "rest.safetensors"
_PACKAGES = ("model_executor", "compilation")


def cached_weights(
    config: RunnerConfig,
    cache: CompileCache,
    checkpoint: Checkpoint,
    files: WeightFiles,
    model: CausalLM,
    context: BuildContext,
) -> "CachedWeights | None":
    """None where there is nothing to gain: other kernels than the CPU's take weights much as they come."""
    asked, allocator = config.load.store_weights, context.allocate
    if asked == "never" or not (cache.root and context.ops.panel_width):
        return None
    if not isinstance(allocator, HugePageAllocator):
        return None
    if (image := allocator.seal()).nbytes < (_LEAST_STORED_BYTES if asked == "auto" else 1):
        return None
    return CachedWeights(config, cache, checkpoint, files, model, image)


@dataclasses.dataclass
class CachedWeights:
    """Whatever goes wrong with the entry costs a message and the packing, and nothing more."""

    config: RunnerConfig
    cache: CompileCache
    checkpoint: Checkpoint
    files: WeightFiles
    model: CausalLM
    image: Image

    def fill(self, names: Collection[str], pack: Callable[[], None]) -> None:
        """Takes the weights from the cache, or has `pack` write them and stores the result.

        `names` are those of the tensors that `pack` would read. The model is not touched once it has run.
        """
        state = module_state(self.model)
        outside = {name: tensor for name, tensor in state.items() if self.image.place_of(tensor) is None}
        place = self._place(names, state)
        if place is None:
            return pack()
        restore = functools.partial(self._restore, place, outside)
        with contextlib.suppress(UnusableEntryError):
            return place.load(restore)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(place.locked())
                return place.load(restore)  # another process may have stored them meanwhile
            except UnusableEntryError as problem:
                if place.entry.folder.exists():
                    logger.warning(
                        "Rebuilding the compile cache's entry %s: %s.", place.entry.folder, problem
                    )
                obstacle = self._lack_of_room(place)
            except OSError as error:
                obstacle = f"it cannot be written ({error})"
            self.image.unmap(keep=False)
            if obstacle:
                stack.close()
                self._warn_unstored(obstacle)
                return pack()
            written = self._written_by(pack, names, outside)
            try:
                self._store(place, written)
            except OSError as error:
                self._warn_unstored(str(error))

    def _place(self, names: Collection[str], state: Mapping[str, Tensor]) -> Place | None:
        try:
            sources = outside_sources({type(part) for part in self.model.modules()}, ["torch", *_PACKAGES])
        except CompilationError as error:
            self._warn_unstored(str(error).removesuffix("."))
            return None
        spec, overrides = self.model.spec, self.config.model.hf_overrides
        declared = read_config(self.checkpoint, overrides), declared_quantization(self.checkpoint, overrides)
        recipe = spec.recipe and {**vars(spec.recipe), "bodies": None, "constants": None}
        places = ((name, tensor, self.image.place_of(tensor)) for name, tensor in state.items())
        parts: dict[str, Any] = {
            "config": declared,
            "recipe": recipe,
            "tensors": list(names),
            "formats": [part.cache_key for part in self.model.modules() if isinstance(part, Matrix)],
            "layout": [(name, place, x.dtype, x.shape) for name, x, place in places if place],
            "parameters": [(name, x.dtype, x.shape) for name, x in self.model.named_parameters()],
        }
        factors = {
            **{name: checksum(repr(value).encode()) for name, value in parts.items()},
            "architecture": spec.architecture,
            "quantization": self.config.model.quantization,
            "checkpoint": self.files.fingerprint(self.cache),
            "shard": dataclasses.asdict(self.config.shard),
            "libraries": library_factors(torch.device("cpu")),
            "source": {**{package: package_checksum(package) for package in _PACKAGES}, **sources},
        }
        return self.cache.place("weights", factors)

    def _restore(self, place: Place, outside: Mapping[str, Tensor], folder: Path) -> None:
        rest = load((folder / _REST).read_bytes())
        written = {name: rest[f"tensor {name}"] for name in outside if f"tensor {name}" in rest}
        if any(outside[name].shape != values.shape for name, values in written.items()):
            raise UnusableEntryError("it has tensors of other shapes")
        if reason := self._reason_to_copy(folder / _IMAGE):
            self.image.read(folder / _IMAGE)
            logger.info("Copied %s of packed weights from the compile cache, as %s.", self._size, reason)
        else:
            self.image.map(folder / _IMAGE)
            logger.info("Mapped %s of packed weights from the compile cache.", self._size)
        self.image.restore_pages(rest)
        for name, values in written.items():
            outside[name].copy_(values)
        if not self._is_public():
            with contextlib.suppress(OSError):
                place.entry.set_readers(private=True)

    def _reason_to_copy(self, path: Path) -> str | None:
        """Sharing must neither slow decoding down nor put the engine at risk."""
        if (asked := self.config.load.store_weights) != "auto":
            return "store_weights is copy" if asked == "copy" else None
        if file_systems.is_shared(path):
            return "another machine may delete the file"
        if numa.count_nodes() > 1:
            return "a mapped file cannot be placed among the NUMA nodes"
        return "the file cannot be mapped in huge pages" if mapping_loses_huge_pages(path) else None

    def _written_by(
        self, pack: Callable[[], None], names: Collection[str], outside: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Leaves out the buffers that every start computes, such as the table of rotations."""
        loaded = set(self.model.state_dict(keep_vars=True))
        for spellings in self.model.plain_tensors:  # A buffer that the checkpoint lacks is the model's own.
            if not any(self.model.checkpoint_name(name, names) in names for name in spellings):
                loaded.difference_update(spellings)
        before = {name: _content(tensor) for name, tensor in outside.items() if name not in loaded}
        pack()
        return {name: tensor for name, tensor in outside.items() if before.get(name) != _content(tensor)}

    def _lack_of_room(self, place: Place) -> str | None:
        """Every rank's part must fit, or each start would replace one with another."""
        shard, others = self.config.shard, 0
        needed = self.image.nbytes * shard.size * (len(shard.partition) or 1)
        for entry in self.cache.entries():
            with contextlib.suppress(OSError):  # another process may be pruning
                others += 0 if entry.kind == "weights" else entry.size()
        if needed + others > self.cache.max_bytes:
            return f"cache_max_bytes would have to be above {needed + others}"
        with contextlib.suppress(OSError):
            self.cache.prune(self.cache.max_bytes - self.image.nbytes)
        with contextlib.suppress(OSError):  # the folder may just have been deleted
            if 2 * needed > shutil.disk_usage(place.entry.folder.parent).free:
                return "they would take more than half of the free disk space"
        return None

    def _store(self, place: Place, written: Mapping[str, Tensor]) -> None:
        def write(folder: Path) -> None:
            tensors = {f"tensor {name}": x.detach().contiguous().clone() for name, x in written.items()}
            (folder / _REST).write_bytes(save(tensors | self.image.scattered_pages()))
            self.image.write(folder / _IMAGE)
            # A copy over it, as from a backup of the cache, would crash the engines that have it mapped.
            (folder / _IMAGE).chmod(0o400)

        if self.files.have_changed():
            raise OSError("the checkpoint changed while it was read")
        place.publish(write, private=not self._is_public())
        with contextlib.suppress(OSError):
            self.cache.prune(self.cache.max_bytes, keep=place.entry)
        logger.info("Stored %s of packed weights in the compile cache.", self._size)
        if not self._reason_to_copy(place.entry.folder / _IMAGE):
            self.image.map(place.entry.folder / _IMAGE)

    def _is_public(self) -> bool:
        """Whether every user can read the checkpoint."""

        def allows(path: Path, bits: int) -> bool:
            return path.stat().st_mode & bits == bits

        with contextlib.suppress(OSError):
            return all(
                allows(path, stat.S_IRGRP | stat.S_IROTH)
                and all(allows(folder, stat.S_IXGRP | stat.S_IXOTH) for folder in path.parents)
                for path in map(Path.resolve, self.files.paths)
            )
        return False

    @property
    def _size(self) -> str:
        return f"{self.image.nbytes / 2**30:.2f} GiB"

    def _warn_unstored(self, reason: str) -> None:
        logger.warning(
            "The packed weights (%s) are not stored in the compile cache %s, so the next start will pack "
            "them again: %s. With store_weights=never, this is not tried.",
            self._size,
            self.cache.root,
            reason,
        )


def _content(tensor: Tensor) -> str:
    return checksum(tensor.detach().reshape(-1).contiguous().view(torch.uint8).numpy().data)
