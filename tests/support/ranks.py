import contextlib
import dataclasses
import sys
import time

import psutil
import torch

from compiled_llm import SamplingParams
from model_executor.control import Command
from tests.support import engines
from tests.support.oracle import LOGPROB_TOLERANCE, random_prompts

# One token, several chunks, and every token of the vocabulary, so that each rank's first and last are read.
PROMPTS = [*random_prompts([1, 20]), list(range(301))]
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "detokenize": False}


@dataclasses.dataclass(frozen=True)
class Imported(Command[list[str]]):
    """Those of the modules that any rank has."""

    modules: tuple[str, ...]

    def run(self, runner):
        return [name for name in self.modules if name in sys.modules]

    def merge(self, answers):
        return sorted(set().union(*answers))


def start(model, level=0, ranks=2, **options):
    return engines.start(
        model, optimization_level=level, tensor_parallel_size=ranks, max_logprobs=-1, **options
    )


def answers(llm):
    """The tokens, and the log-probabilities of the whole vocabulary at each."""
    drawn = GREEDY | {"temperature": 1.0, "seed": 3}
    params = [SamplingParams(**options, logprobs=-1) for options in (drawn, GREEDY, GREEDY)]
    llm.reset_prefix_cache()
    outputs = llm.generate([{"prompt_token_ids": ids} for ids in PROMPTS], params, use_tqdm=False)
    completions = [output.outputs[0] for output in outputs]
    rows = [[row[token].logprob for token in sorted(row)] for one in completions for row in one.logprobs]
    return [list(one.token_ids) for one in completions], torch.tensor(rows)


def one_rank_answers(model, **options):
    with start(model, ranks=1, **options) as llm:
        return answers(llm)


def assert_same(actual, expected):
    assert actual[0] == expected[0]
    torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=LOGPROB_TOLERANCE)


def descendants(pid=None):
    return set(psutil.Process(pid).children(recursive=True))


def rank_processes(processes):
    """In the order of their start."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            command = " ".join(process.cmdline())
            if "executor.rank_process" in command or command.startswith("ray::RankActor"):
                found.append(process)
    return sorted(found, key=lambda process: process.pid)


def assert_gone(processes, seconds=10):
    def alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + seconds
    while (left := list(filter(alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not left
