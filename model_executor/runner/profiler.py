"""Records an engine's steps with torch.profiler."""

import logging
import os
import tempfile
import time
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from compilation.torch_internals import profiler_enabled

logger = logging.getLogger(__name__)


class Profiler:
    """Torch records the thread that starts it, which must be the one that steps."""

    def __init__(self, device: torch.device) -> None:
        # What the files' names begin with.
        self.name = "compiled-llm"
        on_gpu = [ProfilerActivity.CUDA] if device.type == "cuda" else []
        self._activities = [ProfilerActivity.CPU, *on_gpu]
        self._recording: tuple[torch.profiler.profile, Path] | None = None
        self.has_written = False

    @property
    def running(self) -> bool:
        return self._recording is not None

    def check(self, folder: Path) -> None:
        """Raises what `start` would."""
        if self.running or profiler_enabled():
            raise ValueError("a profile is being recorded already; stop that one first")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise ValueError(f"torch_profiler_dir: cannot write to {folder} ({error.strerror})") from error

    def start(self, folder: Path) -> None:
        self.check(folder)
        profile = torch.profiler.profile(activities=self._activities)
        profile.start()
        self._recording = profile, folder

    def stop(self) -> Path:
        if self._recording is None:
            raise ValueError("no profile is being recorded; call start_profile() first")
        (profile, folder), self._recording = self._recording, None
        profile.stop()
        path = folder / f"{self.name}-{os.getpid()}.{time.time_ns()}.pt.trace.json.gz"
        profile.export_chrome_trace(str(path))
        self.has_written = True
        logger.info("Wrote the profile to %s.", path)
        return path
