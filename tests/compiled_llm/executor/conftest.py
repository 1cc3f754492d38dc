import pytest

from compiled_llm.ray_cluster import ray_cluster
from model_executor.platforms.cores import usable_cores
from tests.support.ranks import one_rank_answers


@pytest.fixture(scope="session", autouse=True)
def two_cores():
    if usable_cores() < 2:
        pytest.skip("each rank needs a core")


@pytest.fixture(scope="session")
def one_rank(tiny_llama):
    return one_rank_answers(tiny_llama)


@pytest.fixture(scope="module")
def local_ray():
    with ray_cluster(None):
        yield


@pytest.fixture(params=["mp", "ray"])
def backend(request):
    if request.param == "ray":
        request.getfixturevalue("local_ray")
    return request.param
