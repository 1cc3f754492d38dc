"""A pytest plugin for the stages that run tests, so that one failure costs no other result."""

import os
import sys


def pytest_runtest_logreport(report):
    """pytest keeps tracebacks for its end, which a stage that runs out of time never reaches."""
    if report.failed:
        print(f"\n{report.nodeid} failed:\n{report.longreprtext}", flush=True)


def pytest_runtest_logfinish():
    """After an illegal access, every CUDA call of a process fails. xdist replaces a worker that ends."""
    torch = sys.modules.get("torch")
    if "PYTEST_XDIST_WORKER" in os.environ and torch and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
