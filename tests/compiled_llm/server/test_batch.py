import json
import subprocess

import pytest

from compiled_llm.api import startup
from compiled_llm.cli.main import main
from tests.support.scripted_cli import scripted_runner
from tests.support.servers import ROOT, SCRIPTED, eventually, user


def line(custom_id, url="/v1/completions", **body):
    body = body or {"prompt": f"SAY{custom_id}|"}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


@pytest.fixture
def batch(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(startup, "start_runner", scripted_runner)

    class Batch:
        source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        command = (
            "run-batch",
            tiny_llama,
            "-O0",
            "--max-num-seqs",
            "2",
            "-i",
            str(source),
            "-o",
            str(target),
        )

        def run(self, *flags):
            return main([*self.command, *flags])

        def results(self):
            records = map(json.loads, self.target.read_text().splitlines())
            return sorted(records, key=lambda record: int(record["id"].removeprefix("batch_req_")))

        def texts(self):
            return [record["response"]["body"]["choices"][0]["text"] for record in self.results()]

    return Batch()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_mark_crlf_and_blank_lines_just_work(batch, encoding):
    batch.source.write_bytes(f"{line('a')}\r\n\r\n  \r\n{line('b')}".encode(encoding))
    assert batch.run() == 0
    assert batch.texts() == ["a", "b"]


def test_a_whole_number_may_have_a_point(batch):
    batch.source.write_text(line("a", prompt="SAYabc|", max_tokens=2.0))
    assert batch.run() == 0
    assert batch.texts() == ["ab"]


def test_a_bad_line_gets_an_error_and_the_rest_run(batch):
    bad = {
        "{": "not valid JSON",
        line("é").replace("\\u00e9", "é"): "save the file as UTF-8",
        line("a"): "line 1 has it too",
        line(None): "custom_id must be",
        line("b", url="/v1/embeddings"): "url must be",
        line("c", prompt="x", top_p=7): "top_p must be",
        line("d", prompt="x", stream=True): "stream must be false",
        line("e", prompt="x" * 3000): "longer than max_request_bytes",
    }
    lines = [line("a"), *bad, line("z", "/v1/chat/completions", messages=user("SAYhi|"))]
    batch.source.write_bytes("\n".join(lines).encode("latin-1"))
    assert batch.run("--max-request-bytes", "1000") == 0
    first, *failed, last = batch.results()
    assert first["error"] is None
    assert last["response"]["body"]["choices"][0]["message"]["content"] == "hi"
    for number, (record, message) in enumerate(zip(failed, bad.values(), strict=True), 2):
        assert message in record["error"]["message"] and record["error"]["line"] == number


def test_resume_after_a_kill_neither_loses_nor_repeats(batch):
    lines = ["{", *(line(str(index), prompt="DAWDLE", max_tokens=2) for index in range(40))]
    batch.source.write_text("\n".join(lines))
    with subprocess.Popen([*SCRIPTED, *batch.command], cwd=ROOT) as process:
        try:
            eventually(lambda: batch.target.exists() and batch.target.read_text().count("\n") > 3)
        finally:
            process.kill()
    written = batch.target.read_bytes()
    assert written.count(b"\n") < len(lines)
    # As if the kill had come in the middle of a write.
    batch.target.write_bytes(written[:-9])
    assert batch.run("--resume") == 0
    assert [record["custom_id"] for record in batch.results()] == [None, *map(str, range(40))]
    assert batch.target.read_bytes().startswith(written[:-9].rpartition(b"\n")[0])


def test_a_dead_engine_leaves_its_lines_for_resume(batch, monkeypatch):
    batch.source.write_text(line("a", prompt="CRASH SAYa|"))
    with pytest.raises(SystemExit, match="--resume continues"):
        batch.run()
    monkeypatch.setenv("SCRIPT_SURVIVES", "1")
    assert batch.run("--resume") == 0
    assert batch.texts() == ["a"]


@pytest.mark.parametrize(
    ("existing", "flags", "message"),
    [
        ('{"id": "batch_req_1", "custom_id": "a"}\n', [], "continue it with --resume"),
        ('{"id": "batch_req_1", "custom_id": "b"}\n', ["--resume"], "needs the same input"),
        ("my notes", ["--resume"], "not a result of run-batch"),
    ],
)
def test_an_existing_output_is_never_spoiled(batch, capsys, existing, flags, message):
    batch.source.write_text(line("a"))
    batch.target.write_text(existing)
    assert batch.run(*flags) == 2
    assert message in capsys.readouterr().err
    assert batch.target.read_text() == existing
