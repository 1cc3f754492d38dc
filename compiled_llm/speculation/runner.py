"""A target's runner, with its draft model's in tow."""

import contextlib
from typing import Any

from model_executor.control import Runner


class RunnerWithDraft:
    """Stands for the target. Only what concerns memory reaches the draft too."""

    def __init__(self, target: Runner, draft: Runner) -> None:
        self.target: Any = target
        self.draft: Any = draft

    def __getattr__(self, name: str) -> Any:
        return getattr(self.target, name)

    def sleep(self, level: int = 1) -> None:
        self.target.sleep(level)
        # New weights come for the target alone, so the draft keeps its own.
        self.draft.sleep(1)

    def wake_up(self) -> Any:
        self.draft.wake_up()
        return self.target.wake_up()

    def close(self) -> None:
        with contextlib.closing(self.draft):
            self.target.close()
