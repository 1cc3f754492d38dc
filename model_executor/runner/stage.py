"""Runs one stage of a pipeline: takes a step's rows from the stage before, and hands its own to the next."""

from typing import Protocol

from torch import Tensor

from model_executor.control import SubmittedStep
from model_executor.runner.heads import Passed
from model_executor.runner.runner import ModelRunner
from model_executor.step import Step


class Neighbours(Protocol):
    def receive(self, buffer: Tensor, num_rows: int) -> None:
        """Fills the first rows."""

    def send(self, rows: Tensor) -> None:
        """Does not wait for the next stage, and `rows` may be overwritten at once."""


def run_stage(runner: ModelRunner, step: Step, neighbours: Neighbours) -> SubmittedStep:
    if runner.model.received_features:
        buffer, num_rows = runner.graphs.inputs.received, sum(each.num_tokens for each in step.sequences)
        if (bucket := runner.bucket_for(step)) and bucket.size > num_rows:
            # An earlier step may have left values that are not finite.
            buffer[num_rows : bucket.size].zero_()
        with runner.label("receive"):
            neighbours.receive(buffer, num_rows)
    try:
        submitted = runner.submit(step)
    except ValueError as error:
        # Ranks outlive a ValueError, but the next stage would take each later step's rows for the one before.
        raise RuntimeError(f"a pipeline stage cannot skip a step: {error}") from error
    if isinstance(submitted, Passed):
        with runner.label("send"):
            neighbours.send(submitted.rows)
    return submitted
