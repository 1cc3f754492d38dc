import io
import json
import os
import re
import signal
import sys

import pytest

from compiled_llm import CompiledLLM, SamplingParams
from compiled_llm.api import startup
from compiled_llm.cli.main import main
from model_executor.models.base import CausalLM
from tests.support.scripted_cli import scripted_runner

GREEDY = SamplingParams(temperature=0, max_tokens=6)
FLAGS = ["-O0", "--temperature", "0", "--max-tokens", "6"]


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with CompiledLLM(tiny_llama, optimization_level=0) as llm:
        yield llm


@pytest.fixture
def run(tiny_llama, capsys, monkeypatch):
    def run(command, *flags, stdin="", terminal=False, status=0):
        stream = io.TextIOWrapper(io.BytesIO(stdin.encode()))
        stream.isatty = lambda: terminal
        monkeypatch.setattr("sys.stdin", stream)
        capsys.readouterr()
        assert main([command, tiny_llama, *map(str, flags)]) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setattr(startup, "start_runner", scripted_runner)


def complete(llm, prompt):
    return llm.generate(prompt, GREEDY, use_tqdm=False)[0].outputs[0]


def reply(llm, *turns):
    messages = [{"role": role, "content": content} for role, content in turns]
    return llm.chat(messages, GREEDY, use_tqdm=False)[0].outputs[0].text


def records(out):
    return [json.loads(line) for line in out.split("\n") if line]


def test_one_prompt_prints_its_completion_alone(run, llm):
    assert run("generate", "--prompt", "Hello, you", *FLAGS).out == complete(llm, "Hello, you").text + "\n"


def test_prompts_from_stdin(run, llm):
    out = run("generate", *FLAGS, stdin="One\r\n\r\nTwo\r\n").out
    assert out == f"--- 'One'\n{complete(llm, 'One').text}\n--- 'Two'\n{complete(llm, 'Two').text}\n"


def test_json_lines_in_and_out(run, llm, tmp_path):
    messages = [{"role": "user", "content": "Hi"}]
    given = [{"prompt": "One"}, {"prompt_token_ids": [5, 6]}, {"messages": messages}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, given)))
    out = run("generate", "--prompt-file", tmp_path / "in.jsonl", "--json", *FLAGS).out
    expected = [complete(llm, prompt).token_ids for prompt in [*given[:2], *llm.render_chat(messages)]]
    assert [record["outputs"][0]["token_ids"] for record in records(out)] == expected


def test_the_config_file_takes_the_commands_own_flags(run, tmp_path):
    (tmp_path / "run.yaml").write_text(
        "prompt: One, two\nn: 2\nmax-tokens: 3\nignore-eos: yes\njson: true\nO: 0"
    )
    (record,) = records(run("generate", "--config", tmp_path / "run.yaml").out)
    assert record["prompt"] == "One, two"
    assert [len(output["token_ids"]) for output in record["outputs"]] == [3, 3]


def test_a_refused_prompt_is_named_by_its_line(run):
    out, err = run("generate", *FLAGS, "--max-model-len", "16", stdin="Short\n\n" + "x" * 20, status=2)
    assert out == ""
    assert "stdin:3: the prompt has 20 tokens" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "no prompt is given"),
        (["--prompt", ""], "--prompt is empty"),
        (["--prompt-file", "missing.txt"], "cannot read missing.txt"),
        (["--prompt", "a", "--temperature", "-1"], "temperature must be"),
        (["--prompt", "a", "--max-tokens", "0"], "max_tokens must be"),
    ],
)
def test_mistakes_show_before_the_model_loads(run, monkeypatch, flags, message):
    monkeypatch.delattr(CompiledLLM, "from_engine_args")
    assert message in run("generate", *flags, terminal=True, status=2).err


@pytest.mark.parametrize("command", ["generate", "chat"])
@pytest.mark.parametrize(("flags", "silent"), [([], True), (["--no-disable-log-stats"], False)])
def test_stats_stay_out_of_streamed_text_unless_asked_for(run, monkeypatch, command, flags, silent):
    def report(args):
        raise ValueError(args.create_engine_config().observability_config)

    monkeypatch.setattr(CompiledLLM, "from_engine_args", report)
    assert f"disable_log_stats={silent}" in run(command, *flags, stdin="Hi", status=2).err


@pytest.mark.parametrize(
    "words", [["generate", "--prompt=a"], ["generate", "--prompt=a", "--prompt=b"], ["chat"]]
)
def test_an_output_that_ends_in_an_error_fails_the_command(run, monkeypatch, words):
    logits = CausalLM.logits
    monkeypatch.setattr(CausalLM, "logits", lambda *arguments: logits(*arguments) / 0)
    assert "not finite" in run(*words, "-O0", stdin="Hi\n", status=2).err.splitlines()[-1]


def test_chat_keeps_the_conversation_until_reset(run, llm):
    opening = [("system", "Be brief"), ("user", "Hi")]
    first = reply(llm, *opening)
    second = reply(llm, *opening, ("assistant", first), ("user", "Hi"))
    assert first != second
    out = run("chat", *FLAGS, "--system-prompt", "Be brief", stdin="Hi\n\nHi\n/reset\nHi\n/exit\nHi\n").out
    assert out == f"{first}\n{second}\n{first}\n"


def test_chat_with_a_template_file(run, llm, tmp_path):
    (tmp_path / "template.jinja").write_text("Q: {{ messages[-1].content }}")
    out = run("chat", *FLAGS, "--chat-template", tmp_path / "template.jinja", stdin="Hi\n").out
    assert out == complete(llm, "Q: Hi").text + "\n"


def test_in_a_terminal_chat_outlives_a_refused_message(run, llm):
    flags, stdin = [*FLAGS, "--max-model-len", "64"], "x" * 64 + "\nHi\n"
    out, err = run("chat", *flags, stdin=stdin, terminal=True)
    assert "/reset starts a new conversation" in err
    assert out == reply(llm, ("user", "Hi")) + "\n"
    assert "max_model_len is 64" in run("chat", *flags, stdin=stdin, status=2).err


def test_ctrl_c_stops_a_reply_in_a_terminal_and_the_command_elsewhere(run, llm, monkeypatch):
    stream, calls = CompiledLLM.stream, []

    def interrupted_once(self, *arguments):
        calls.append(arguments)
        if len(calls) == 1:
            raise KeyboardInterrupt
        yield from stream(self, *arguments)

    monkeypatch.setattr(CompiledLLM, "stream", interrupted_once)
    out = run("chat", *FLAGS, stdin="Hi\nAgain\n", terminal=True).out
    assert out == "\n" + reply(llm, ("user", "Hi"), ("assistant", ""), ("user", "Again")) + "\n"
    calls.clear()
    run("chat", *FLAGS, stdin="Hi\nAgain\n", status=130)
    assert len(calls) == 1


def test_the_chat_flag_sends_a_text_prompt_as_a_message(run, llm):
    one, two = (reply(llm, ("user", text)) for text in ("One", "Two"))
    assert run("generate", "--chat", "--prompt", "One", *FLAGS).out == one + "\n"
    assert run("generate", "--chat", *FLAGS, stdin="One\nTwo").out == f"--- 'One'\n{one}\n--- 'Two'\n{two}\n"


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_each_run_samples_anew_unless_given_the_logged_seed(run, tmp_path, caplog, command):
    def sample(*flags):
        return run(
            command, "-O0", "--temperature=2", "--max-tokens=16", "--ignore-eos", *flags, stdin="Hi"
        ).out

    first = sample()
    (seed,) = re.findall(r"--seed (\d+)", caplog.text)
    (tmp_path / "seed.yaml").write_text(f"seed: {seed}")
    assert sample("--seed", seed) == sample("--config", tmp_path / "seed.yaml") == first != sample()
    assert sample("--seed", 0) == sample("--seed", 0)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_outputs_come_in_order_as_they_finish_and_a_signal_loses_none(run, monkeypatch, caplog, stop):
    prompts, early = ["SAYlong|", "SAYa|", "endless", "SAYb|"], []

    def stopped_at_step_20(config):
        runner = scripted_runner(config)
        submit, steps = runner.submit, iter(range(1000))

        def counted(step):
            if next(steps) == 20:
                early.extend(records(sys.stdout.getvalue()))
                signal.raise_signal(stop)
            return submit(step)

        runner.submit = counted
        return runner

    monkeypatch.setattr(startup, "start_runner", stopped_at_step_20)
    # By default SIGTERM would end pytest.
    before = signal.signal(stop, signal.default_int_handler)
    try:
        out = run("generate", "-O0", "--json", "--temperature=0", stdin="\n".join(prompts), status=130).out
    finally:
        assert signal.signal(stop, before) is signal.default_int_handler
    assert [record["prompt"] for record in early] == prompts[:2]
    assert [record["outputs"][0]["text"] for record in records(out)] == ["long", "a", "b"]
    assert "3 of 4 outputs written. The first that is missing is number 3" in caplog.text


@pytest.mark.parametrize(
    "command", [["generate"], ["generate", "--json"], ["chat"], ["config"], ["serve", "-h"]]
)
@pytest.mark.parametrize("is_pipe", [False, True], ids=["full-disk", "closed-pipe"])
def test_an_output_that_fails_costs_at_most_one_message(run, scripted, monkeypatch, command, is_pipe):
    reader, writer = os.pipe()
    os.close(reader)
    # Closing them flushes, as Python does at exit.
    with open(writer, "w") as pipe, open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", pipe if is_pipe else full)
        err = run(*command, "-O0", stdin="SAYa|", status=141 if is_pipe else 2).err
    assert err == (
        "" if is_pipe else "compiled-llm: error: cannot write the output: No space left on device\n"
    )
