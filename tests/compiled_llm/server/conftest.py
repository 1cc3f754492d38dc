import pytest

from compiled_llm import AsyncEngineArgs
from compiled_llm.api import startup
from compiled_llm.config.server import ServerConfig
from compiled_llm.server.access import Access
from compiled_llm.server.app import create_app
from compiled_llm.server.frontend import Frontend
from tests.support.chat_formats import HERMES
from tests.support.checkpoints import CHAT_TEMPLATE
from tests.support.puppets import puppet_of
from tests.support.scripted_cli import scripted_runner
from tests.support.servers import KEY, REAL, SCRIPTED, serving, serving_here


@pytest.fixture(scope="session")
def server(tiny_llama, tmp_path_factory):
    flags = ["--dtype", "float32", "--max-request-bytes", "1M"]
    with serving(REAL, tiny_llama, tmp_path_factory.mktemp("server"), *flags) as running:
        yield running


@pytest.fixture(scope="module")
def frontend(tiny_llama):
    """Of a scripted engine in this process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(startup, "start_runner", scripted_runner)
        made = Frontend(AsyncEngineArgs(tiny_llama, optimization_level=0))
    with made.llm:
        yield made


@pytest.fixture(scope="session")
def scripted(tiny_llama, tmp_path_factory):
    """Runs two requests at a time and queues one."""
    template = "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}" + CHAT_TEMPLATE
    flags = ["--max-num-seqs", "2", "--max-queued-requests", "1", "--enable-log-requests"]
    flags += ["--reasoning-parser", "qwen3", "--chat-template", template]
    with serving(SCRIPTED, tiny_llama, tmp_path_factory.mktemp("scripted"), *flags) as running:
        yield running


@pytest.fixture(scope="session")
def _puppet(tiny_llama, tmp_path_factory):
    with puppet_of(tiny_llama, tmp_path_factory.mktemp("puppet")) as made:
        app = create_app(
            made.frontend, Access([KEY, "second"]), ServerConfig(max_stored_response_bytes=30_000)
        )
        with serving_here(app) as made.server:
            yield made


@pytest.fixture
def puppet(_puppet):
    """With a client as `server`, and a template of Hermes' kind."""
    _puppet.use(HERMES)
    return _puppet
