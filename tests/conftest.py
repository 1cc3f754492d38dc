import contextlib
import gc
import os
import signal
from unittest import mock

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

from compilation.cache.store import CompileCache
from tests.support.checkpoints import save_tiny

# The tests of such a folder share servers, ranks or a report, so one worker runs them all.
SHARING_FOLDERS = ("server", "executor", "explain")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        shared = item.path.parent.name in SHARING_FOLDERS
        item.add_marker(pytest.mark.xdist_group(item.path.parent.name if shared else item.path.stem))


def pytest_collection_finish():
    # Tracing makes millions of objects, and each full collection would walk all of torch and Transformers.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    # Otherwise a test's random tensors would depend on which tests its worker has run before.
    torch.default_generator.manual_seed(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Keeps `make test-quick` free of compiles, even of those that another test has cached."""
    fetch = CompileCache.fetch

    def fetch_without_tools(cache, kind, factors, build, load, require_tools=None):
        if require_tools:
            pytest.fail("this test compiles, so it needs @pytest.mark.compiles")
        return fetch(cache, kind, factors, build, load)

    may_compile = any(map(item.get_closest_marker, ("compiles", "slow", "gpu")))
    with mock.patch.object(CompileCache, "fetch", fetch if may_compile else fetch_without_tools):
        return (yield)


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
