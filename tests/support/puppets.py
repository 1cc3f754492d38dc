"""An engine in this process whose model says what a test has queued for it."""

import shutil
from collections import deque
from contextlib import contextmanager

import pytest
import torch

from compiled_llm import AsyncEngineArgs
from compiled_llm.api import startup
from compiled_llm.chat.model import ChatModel
from compiled_llm.server.frontend import Frontend
from tests.support.chat_formats import SPECIAL_TOKENS
from tests.support.checkpoints import TINY
from tests.support.fake_runner import FakeRunner

VOCAB, EOS = TINY["vocab_size"], TINY["eos_token_id"]
CONTEXT = 4096


class _Runner(FakeRunner):
    """Each sequence takes the next script. Without one, or where a grammar forbids it, tokens are random."""

    def __init__(self):
        super().__init__(2048, 16, VOCAB)
        self.scripts, self._remaining = deque(), {}
        self._noise = torch.Generator().manual_seed(0)

    def submit(self, step):
        sampling = [item.sequence_id for item in step.sequences if item.samples]
        logits = torch.randn(len(sampling), VOCAB, generator=self._noise)
        for row, sequence_id in enumerate(sampling):
            if sequence_id not in self._remaining:
                self._remaining[sequence_id] = iter(self.scripts.popleft() if self.scripts else ())
            if (token_id := next(self._remaining[sequence_id], None)) is not None:
                logits[row, token_id] = 100
        return self._sampler.run(step, lambda rows: logits)


class Puppet:
    def __init__(self, frontend, runner):
        self.frontend, self._runner = frontend, runner
        self.tokenizer = frontend.requests.tokenizer_for("a puppet")
        # The text of each prompt so far.
        self.prompts = []
        create = frontend.requests.create

        def noting_create(prompt, *rest):
            request = create(prompt, *rest)
            self.prompts.append(self.tokenizer.decode(request.prompt_token_ids))
            return request

        frontend.requests.create = noting_create

    def use(self, template, tool_parser=None, reasoning_parser=None):
        self.frontend.chat_model = ChatModel(self.frontend.requests, template, tool_parser, reasoning_parser)
        self._runner.scripts.clear()
        self.prompts.clear()

    def says(self, *replies):
        self._runner.scripts.extend([*self.tokenizer.encode(reply, False), EOS] for reply in replies)


@contextmanager
def puppet_of(model, folder):
    """Its tokenizer counts the tags of every format as special."""
    from transformers import AutoTokenizer

    shutil.copytree(model, folder, dirs_exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(SPECIAL_TOKENS, special_tokens=True)
    tokenizer.save_pretrained(folder)
    runner, overrides = _Runner(), {"max_position_embeddings": CONTEXT}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(startup, "start_runner", lambda config: runner)
        frontend = Frontend(
            AsyncEngineArgs(
                folder,
                optimization_level=0,
                hf_overrides=overrides,
                served_model_name=["tiny", "org/tiny"],
                disable_log_stats=True,
            )
        )
    with frontend.llm:
        yield Puppet(frontend, runner)
