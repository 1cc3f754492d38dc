import json

import openai
import pytest

from compiled_llm import SamplingParams
from compiled_llm.cli.main import main
from tests.support import engines
from tests.support.adapters import save_adapter
from tests.support.servers import REAL, serving, user

FLAGS = ["--dtype", "float32", "--enable-lora", "--max-loras", "2"]
GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def loras(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {name: save_adapter(tiny_llama, folder / name, seed) for seed, name in enumerate(["sql", "poems"])}


@pytest.fixture(scope="module")
def replies(tiny_llama, loras):
    """By model: the completion, and the chat reply."""
    params = SamplingParams(**GREEDY)
    with engines.start(tiny_llama, optimization_level=0, enable_lora=True) as llm:
        texts = {
            name: [
                call(prompt, params, lora_request=lora, use_tqdm=False)[0].outputs[0].text
                for call, prompt in ((llm.generate, "Hi"), (llm.chat, user("Hi")))
            ]
            for name, lora in {"tiny": None, **loras}.items()
        }
    assert len({text for pair in texts.values() for text in pair}) == 6
    return texts


@pytest.mark.slow
def test_server_lists_and_serves_adapters(tiny_llama, tmp_path, loras, replies):
    modules = [f"sql={loras['sql'].path}", json.dumps({"name": "poems", "path": loras["poems"].path})]
    with serving(
        REAL, tiny_llama, tmp_path, *FLAGS, *(f"--lora-modules={each}" for each in modules)
    ) as server:
        client = server.client
        assert [model.id for model in client.models.list()] == list(replies)
        for name, expected in replies.items():
            completion = client.completions.create(model=name, prompt="Hi", **GREEDY)
            chat = client.chat.completions.create(model=name, messages=user("Hi"), **GREEDY)
            assert [completion.choices[0].text, chat.choices[0].message.content] == expected
            assert completion.model == chat.model == name
        with pytest.raises(openai.NotFoundError, match="use tiny, sql, poems"):
            client.completions.create(model="prose", prompt="Hi")


@pytest.fixture
def run_batch(tiny_llama, tmp_path):
    source, body = tmp_path / "in.jsonl", {"model": "sql", "prompt": "Hi", **GREEDY}
    source.write_text(json.dumps({"custom_id": "a", "url": "/v1/completions", "body": body}))
    files = ["-i", str(source), "-o", str(tmp_path / "out.jsonl")]
    return lambda *flags: main(["run-batch", tiny_llama, "-O0", "--device", "cpu", *files, *flags])


def test_batch_lines_name_adapters(run_batch, tmp_path, loras, replies):
    assert run_batch(*FLAGS, "--lora-modules", f"sql={loras['sql'].path}") == 0
    answer = json.loads((tmp_path / "out.jsonl").read_text())
    assert answer["response"]["body"]["choices"][0]["text"] == replies["sql"][0]


def test_bad_modules_stop_the_start(run_batch, loras, capsys):
    path = loras["sql"].path
    for message, flags in {
        "needs --enable-lora": ["--lora-modules", f"sql={path}"],
        "NAME=PATH": [*FLAGS, "--lora-modules", path],
        "two models": [*FLAGS, *["--lora-modules", f"sql={path}"] * 2],
        "max_lora_rank=4": [*FLAGS, "--max-lora-rank", "4", "--lora-modules", f"sql={path}"],
    }.items():
        assert run_batch(*flags) == 2
        assert message in capsys.readouterr().err
