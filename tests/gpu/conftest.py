import importlib

import pytest
import torch

from model_executor.attention.backends import is_installed

collect_ignore_glob = [] if is_installed("triton") else ["*"]


@pytest.fixture(autouse=True)
def device(monkeypatch):
    torch.manual_seed(0)
    importlib.import_module("tests.gpu.device").stand_in_if_rehearsing(monkeypatch)
