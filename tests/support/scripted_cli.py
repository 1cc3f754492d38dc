"""The command line over a model that obeys its prompt: `python -m tests.support.scripted_cli`.

It writes what follows the last SAY, up to "|", and then ends. After DAWDLE it writes slowly and for ever,
and after CRASH it raises. Otherwise its logits are those of the fake runner.
It does not start while the file that SCRIPT_WAITS_FOR names exists.
"""

import os
import sys
import time

import numpy as np

from compiled_llm.api import startup
from compiled_llm.cli.main import main
from compiled_llm.tokenizer import load_tokenizer
from tests.support.checkpoints import TINY
from tests.support.fake_runner import FakeRunner, logits_after

VOCAB, EOS = TINY["vocab_size"], TINY["eos_token_id"]


def scripted_runner(config):
    tokenizer = load_tokenizer(config)
    while os.path.exists(os.environ.get("SCRIPT_WAITS_FOR", "")):
        time.sleep(0.02)

    def next_token(context):
        text = tokenizer.decode(list(context))
        if "CRASH" in text and "SCRIPT_SURVIVES" not in os.environ:
            raise RuntimeError("the model was told to crash")
        if "DAWDLE" in text:
            time.sleep(0.02)
            return tokenizer.encode("z")[0]
        if "SAY" not in text:
            return None
        script, _, rest = text.rpartition("SAY")[2].partition("|")
        written = rest.rpartition("assistant\n")[2]
        return [*tokenizer.encode(script)[len(tokenizer.encode(written)) :], EOS][0]

    def logits(context):
        values = logits_after(context, VOCAB)
        if (token_id := next_token(context)) is not None:
            values[token_id] = np.float32(100)
        return values

    runner = FakeRunner(512, config.cache_config.block_size, VOCAB)
    runner.logits_after = logits
    return runner


if __name__ == "__main__":
    startup.start_runner = scripted_runner
    sys.exit(main())
