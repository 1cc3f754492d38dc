"""A target's runner, with its draft model's in tow."""

import contextlib

from model_executor.control import Command, Runner, SubmittedStep, T
from model_executor.step import Step


class RunnerWithDraft:
    """Stands for the target. Each command says what the draft gets of it."""

    def __init__(self, target: Runner, draft: Runner) -> None:
        self.target, self.draft = target, draft
        self.pools, self.vocab_size, self.overlaps = target.pools, target.vocab_size, target.overlaps

    @property
    def failure(self) -> str | None:
        return self.target.failure or self.draft.failure

    def label(self, name: str) -> contextlib.AbstractContextManager[object]:
        return self.target.label(name)

    def submit(self, step: Step) -> SubmittedStep:
        return self.target.submit(step)

    def control(self, command: Command[T]) -> T:
        answer = self.target.control(command)
        if (for_draft := command.for_draft()) is not None:
            self.draft.control(for_draft)
        return answer

    def close(self) -> None:
        with contextlib.closing(self.draft):
            self.target.close()
