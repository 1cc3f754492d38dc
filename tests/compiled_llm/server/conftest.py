import pytest

from tests.support.checkpoints import CHAT_TEMPLATE
from tests.support.servers import REAL, SCRIPTED, serving


@pytest.fixture(scope="session")
def server(tiny_llama, tmp_path_factory):
    flags = ["--dtype", "float32", "--max-request-bytes", "1M"]
    with serving(REAL, tiny_llama, tmp_path_factory.mktemp("server"), *flags) as running:
        yield running


@pytest.fixture(scope="session")
def scripted(tiny_llama, tmp_path_factory):
    """Runs two requests at a time and queues one."""
    template = "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}" + CHAT_TEMPLATE
    flags = ["--max-num-seqs", "2", "--max-queued-requests", "1", "--enable-log-requests"]
    flags += ["--reasoning-parser", "qwen3", "--chat-template", template]
    with serving(SCRIPTED, tiny_llama, tmp_path_factory.mktemp("scripted"), *flags) as running:
        yield running
