"""A verb that the engine knows nothing of. This is all that it takes."""

import os
from dataclasses import dataclass
from pathlib import Path

from model_executor.control import Command


@dataclass(frozen=True)
class Sign(Command[list[str]]):
    """Each runner leaves a file in the folder, and answers with its name."""

    folder: Path
    role: str = "target"

    def run(self, runner):
        if not self.folder.is_dir():
            raise ValueError("there is nowhere to sign")
        name = f"{self.role}-{os.getpid()}-{id(runner)}"
        (self.folder / name).touch()
        return [name]

    def merge(self, answers):
        return [name for names in answers for name in names]

    def for_draft(self):
        return Sign(self.folder, "draft")
