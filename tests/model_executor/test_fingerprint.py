import os
import shutil
from unittest import mock

import pytest

from compilation.cache import entry
from compilation.cache.store import CompileCache
from compilation.config import CompilationConfig
from model_executor.checkpoint import Checkpoint, fingerprint
from model_executor.checkpoint.fingerprint import WeightFiles


@pytest.fixture
def weights(tiny_llama, tmp_path, monkeypatch):
    """Is treated as a large file."""
    monkeypatch.setattr(fingerprint, "_LEAST_REMEMBERED_BYTES", 0)
    monkeypatch.setattr(entry, "_PART_BYTES", 1 << 16)
    return shutil.copytree(tiny_llama, tmp_path / "model") / "model.safetensors"


def fingerprint_of(weights):
    """And whether the file had to be read."""
    cache = CompileCache(CompilationConfig(cache_dir=str(weights.parent.parent / "cache")))
    with mock.patch.object(fingerprint, "file_checksum", wraps=entry.file_checksum) as read:
        return WeightFiles(Checkpoint(str(weights.parent))).fingerprint(cache), read.called


def test_one_bit_counts_though_path_inode_size_and_mtime_stay(weights, monkeypatch):
    monkeypatch.setattr(fingerprint, "_SETTLING_SECONDS", -1)
    first, was_read = fingerprint_of(weights)
    assert was_read and fingerprint_of(weights) == (first, False)
    before, files = weights.stat(), WeightFiles(Checkpoint(str(weights.parent)))
    assert not files.have_changed()
    content = weights.read_bytes()
    while weights.stat().st_ctime_ns == before.st_ctime_ns:
        weights.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert files.have_changed() and fingerprint_of(weights)[0] != first


def test_a_copy_has_the_same_fingerprint_and_a_young_file_is_not_trusted(weights, monkeypatch):
    monkeypatch.setattr(fingerprint, "_SETTLING_SECONDS", 3600)
    copy = shutil.copytree(weights.parent, weights.parent.with_name("copy")) / weights.name
    assert fingerprint_of(weights) == fingerprint_of(copy) == (fingerprint_of(weights)[0], True)
