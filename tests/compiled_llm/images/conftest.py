import functools

import pytest

from tests.support.vision import save_vision


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return functools.cache(lambda family: save_vision(tmp_path_factory.mktemp(family), family))
