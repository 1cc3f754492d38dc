import json
import os
import re
import resource
import subprocess
from pathlib import Path

import pytest

from compiled_llm.api import startup
from compiled_llm.cli.main import main
from compiled_llm.executor import start_runner
from tests.support.scripted_cli import scripted_runner
from tests.support.servers import ROOT, SCRIPTED, eventually, user

# Written by version 0.1.0 for the lines of `three_lines`, whose second is refused.
RELEASED_RESULTS = Path(__file__).with_name("released_results.jsonl")
# Half of all tokens decode to nothing or to U+FFFD, so short texts are sometimes equal by chance.
SAMPLED = {"temperature": 2, "max_tokens": 32, "ignore_eos": True}


def line(custom_id, url="/v1/completions", **body):
    body = body or {"prompt": f"SAY{custom_id}|"}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def three_lines(top_p=7):
    return "\n".join([line("a"), line("b", prompt="SAYb|", top_p=top_p), line("c")])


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
            data = self.target.read_bytes()
            records = map(json.loads, filter(str.strip, data.decode(json.detect_encoding(data)).splitlines()))
            return sorted(records, key=lambda record: int(record["id"].removeprefix("batch_req_")))

        def texts(self):
            bodies = [record["response"]["body"] for record in self.results()]
            return [choice["text"] for body in bodies for choice in body["choices"]]

    return Batch()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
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
        line("b", url="/v1/images/generations"): "url must be",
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
        ('{"id": "batch_req_1", "custom_id": "a", "error": null,}', ["--resume"], ":1: this is not a result"),
        ("my notes", ["--resume"], ":1: this is not a result of run-batch"),
        ('\n{"id": "batch_req_1", custom_id": "a", "error": null}', ["--resume"], ":2: this is not a result"),
        (
            '{"id": "batch_req_2", "cu\n{"id": "batch_req_1", "custom_id": "a"}',
            ["--resume"],
            ":1: this is not",
        ),
    ],
)
def test_an_existing_output_is_never_spoiled(batch, capsys, existing, flags, message):
    batch.source.write_text(line("a"))
    batch.target.write_text(existing)
    assert batch.run(*flags) == 2
    assert message in capsys.readouterr().err
    assert batch.target.read_text() == existing


def test_files_that_were_joined_are_read_whole(batch):
    batch.source.write_bytes(b"".join(f"{line(name)}\n".encode("utf-8-sig") for name in "ab"))
    assert batch.run() == 0
    assert batch.texts() == ["a", "b"]


@pytest.mark.parametrize(
    ("prompt", "flags"), [(["a"], []), (["a"], ["--seed=5"]), (["a", "a"], ["--seed=5"])]
)
def test_no_sample_repeats_within_a_run_or_after_resume(batch, monkeypatch, prompt, flags):
    if len(prompt) > 1:  # These use the engine's seed, which the fake runner ignores.
        monkeypatch.setattr(startup, "start_runner", start_runner)
    for count in (3, 6):
        batch.source.write_text("\n".join(line(n, prompt=prompt, n=2, **SAMPLED) for n in range(count)))
        assert batch.run("--resume", "--max-num-seqs", "1", *flags) == 0
    assert len(set(batch.texts())) == 6 * 2 * len(prompt)


def test_the_logged_seed_repeats_each_line_whatever_runs_beside_it(batch, caplog):
    lines = [line(str(n), prompt="a", **SAMPLED) for n in range(4)]
    lines.append(line("own", prompt="a", seed=3, **SAMPLED))

    def texts(lines, *flags):
        batch.target.unlink(missing_ok=True)
        batch.source.write_text("\n".join(lines))
        assert batch.run(*flags) == 0
        return batch.texts()

    first = texts(lines)
    (seed,) = re.findall(r"--seed (\d+)", caplog.text)
    assert texts(lines[::-1], "--seed", seed, "--max-num-seqs", "1") == first[::-1]
    assert [a == b for a, b in zip(texts(lines), first, strict=True)] == [False] * 4 + [True]


def test_resume_refuses_a_changed_request_but_not_a_respelled_one(batch, capsys):
    batch.source.write_text(line("a", prompt="SAYé|", temperature=1.0))
    assert batch.run() == 0
    written = batch.target.read_bytes()
    respelled = '{"body":{"temperature":1,"prompt":"SAYé|"},  "url":"/v1/completions","custom_id":"a"}'
    batch.source.write_text(respelled, "utf-16")
    assert batch.run("--resume") == 0
    batch.source.write_text(respelled.replace("é", "e"))
    assert batch.run("--resume") == 2
    assert 'line 1 as custom_id "a", but that request has changed' in capsys.readouterr().err
    assert batch.target.read_bytes() == written
    batch.target.write_text("")
    assert batch.run("--resume") == 0
    assert batch.texts() == ["e"]


@pytest.mark.parametrize(
    "save",
    [
        lambda a, c: f"{a}\n{c}\n".encode(),
        lambda a, c: f"{c}\n{a}".encode(),
        lambda a, c: f"\r\n{a}\r\n \r\n{c}\r\n\r\n".encode("utf-8-sig"),
        lambda a, c: f"{a}\r\n{c}".encode("utf-16"),
        lambda a, c: f"\ufeff{a}\r{c}\r".encode("utf-16-be"),
        lambda a, c: f"{a}\n{c}\n{a[:50]}\n\n".encode(),
        lambda a, c: f"{a}\n{c}\n{a[:50]}".encode("utf-16")[:-1],
    ],
    ids=["plain", "reordered", "notepad", "utf-16", "big-endian", "cut-and-saved", "cut-in-a-character"],
)
def test_a_failed_line_is_retried_in_released_results_as_an_editor_saves_them(batch, caplog, save):
    a, _, c = sorted(RELEASED_RESULTS.read_text().splitlines())
    batch.target.write_bytes(save(a, c))
    batch.source.write_text(three_lines(top_p=1))
    assert batch.run("--resume") == 0
    assert batch.texts() == ["a", "b", "c"]
    assert batch.results()[::2] == [json.loads(a), json.loads(c)]
    assert "2 results, from batch_req_1 on, have no request_hash" in caplog.text


def test_released_results_are_kept_whole_and_those_without_a_line_are_named(batch, caplog):
    batch.target.write_bytes(RELEASED_RESULTS.read_bytes())
    batch.source.write_text(three_lines().rpartition("\n")[0])
    assert batch.run("--resume") == 0
    assert batch.target.read_bytes() == RELEASED_RESULTS.read_bytes()
    assert "1 results, from batch_req_3 on, answer lines that the input no longer has" in caplog.text


def test_a_stored_hash_stays_valid(batch, caplog):
    batch.source.write_text(line("a"))
    batch.target.write_text('{"id": "batch_req_1", "custom_id": "a", "request_hash": "717297858d9943a9"}')
    assert batch.run("--resume") == 0
    assert "Nothing to do" in caplog.text and "WARNING" not in caplog.text


def test_the_output_is_locked_while_the_model_loads(batch, tmp_path, monkeypatch, capsys):
    (link := tmp_path / "link").symlink_to(batch.target)
    statuses = []

    def start_a_rival(config):
        monkeypatch.setattr(startup, "start_runner", scripted_runner)
        statuses.append(batch.run("-o", str(link), "--resume"))
        return scripted_runner(config)

    monkeypatch.setattr(startup, "start_runner", start_a_rival)
    batch.source.write_text(line("a"))
    assert (batch.run(), statuses) == (0, [2])
    assert "another run-batch is writing" in capsys.readouterr().err
    assert batch.texts() == ["a"]


def test_the_output_may_be_a_pipe_and_its_reader_may_leave(batch, monkeypatch, capsys):
    batch.source.write_text(line("a"))
    reader, writer = os.pipe()
    assert batch.run("-o", f"/dev/fd/{writer}") == 0
    assert json.loads(os.read(reader, 4096))["custom_id"] == "a"
    monkeypatch.setattr(startup, "start_runner", lambda config: os.close(reader) or scripted_runner(config))
    assert batch.run("-o", f"/dev/fd/{writer}") == 141
    assert "error" not in capsys.readouterr().err
    os.close(writer)


def test_a_full_disk_is_one_message_and_leaves_whole_lines_to_resume(batch, capsys):
    # Large, as the limit holds for pytest's own files too.
    names = [letter * 2**17 for letter in "abc"]
    batch.source.write_text("\n".join(line(name, prompt="SAYa|") for name in names))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3 * 2**16, limits[1]))
    try:
        assert batch.run() == 2
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert capsys.readouterr().err.endswith("File too large; --resume continues\n")
    assert batch.texts() == ["a"]
    assert batch.run("--resume") == 0
    assert [record["custom_id"] for record in batch.results()] == names
