"""One folder of the compile cache: its files, and a manifest that vouches for them."""

import json
import os
import shutil
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import xxhash

MANIFEST = "manifest.json"


class UnusableEntryError(Exception):
    """The entry is damaged, out of date, or not to be trusted."""


def checksum(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


@dataclass(frozen=True)
class Entry:
    folder: Path

    @property
    def kind(self) -> str:
        return self.folder.name.rpartition("-")[0]

    def factors(self) -> dict[str, str]:
        """What the entry was built from; empty if its manifest is unreadable."""
        try:
            return dict(json.loads((self.folder / MANIFEST).read_bytes())["factors"])
        except (OSError, ValueError, KeyError, TypeError):
            return {}

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.folder.iterdir())

    def last_used(self) -> float:
        return self.folder.stat().st_mtime

    def verify(self, factors: Mapping[str, str]) -> None:
        """Must pass before anything in the entry is loaded."""
        try:
            trusted_owners = (os.getuid(), 0, self.folder.parent.stat().st_uid)
            for path in (self.folder, *self.folder.iterdir()):
                status = path.stat()
                if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) or status.st_uid not in trusted_owners:
                    raise UnusableEntryError(f"other users can write to {path.name}")
            manifest = json.loads((self.folder / MANIFEST).read_bytes())
            if manifest["factors"] != factors:
                raise UnusableEntryError("its manifest describes other code")
            found = _checksums(self.folder)
            for name in found.keys() | manifest["files"].keys():
                if found.get(name) != manifest["files"].get(name):
                    raise UnusableEntryError(f"{name} fails its checksum")
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UnusableEntryError(f"it cannot be read ({error})") from error

    def publish(self, built: Path, factors: Mapping[str, str]) -> None:
        """Readers see the whole entry or none. The caller holds the entry's lock."""
        partial = self.folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir(mode=0o755)
            for path in built.iterdir():
                shutil.copyfile(path, partial / path.name)
            (partial / MANIFEST).write_text(
                json.dumps({"factors": factors, "files": _checksums(built)}, indent=1)
            )
            for path in partial.iterdir():
                path.chmod(0o644)
            self.remove()
            partial.rename(self.folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def remove(self) -> None:
        if self.folder.exists():
            shutil.rmtree(self.folder)


def _checksums(folder: Path) -> dict[str, str]:
    return {path.name: checksum(path.read_bytes()) for path in folder.iterdir() if path.name != MANIFEST}
