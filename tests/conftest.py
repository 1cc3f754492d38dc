import contextlib
import os
import signal

import pytest
import torch

# Triton reads this when a kernel is defined, so it must be set before any test module is imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# A shell starts a background job with Ctrl-C ignored, which the programs under test would inherit.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    with contextlib.suppress(ValueError):  # only the main thread may
        signal.signal(signal.SIGINT, signal.default_int_handler)

from tests.support.checkpoints import save_tiny


@pytest.fixture(scope="session", autouse=True)
def cache_root(tmp_path_factory):
    """One compile cache for all workers, so that tests share what they compile and spare the user's."""
    run = tmp_path_factory.getbasetemp()
    root = (run.parent if "PYTEST_XDIST_WORKER" in os.environ else run) / "compile-cache"
    root.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COMPILED_LLM_CACHE_ROOT", str(root))
        yield root


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny-llama"))
