import functools

import pytest

from model_executor.loader import build
from tests.support.checkpoints import save_tiny
from tests.support.variants import VARIANTS


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @functools.cache
    def checkpoint(variant):
        model_type, options = VARIANTS[variant]
        return save_tiny(tmp_path_factory.mktemp(variant), model_type, **{"num_hidden_layers": 2} | options)

    return checkpoint


@pytest.fixture
def loader_warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(build.logger, "warning", lambda message, *values: messages.append(message % values))
    return messages
