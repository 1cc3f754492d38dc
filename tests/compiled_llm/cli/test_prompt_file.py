import pytest

from compiled_llm.cli.prompt_file import read_prompts

TEXT = "One, two\n  caf\u00e9 \u2028 au lait\n"
JSONL = '{"prompt": "One, two"}\n"  caf\\u00e9 \u2028 au lait"\n'
RECORDS = [{"prompt": "One, two"}, {"prompt": "  caf\u00e9 \u2028 au lait"}]


def read(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_prompts(str(path))


@pytest.mark.parametrize(("name", "content"), [("p.txt", TEXT), ("p.jsonl", JSONL), ("p", JSONL)])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.rstrip("\n"),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n# prompts\n" + text.replace("\n", " \t\n \n"),
    ],
    ids=["no-last-newline", "bom", "windows", "utf-16-le", "cr", "spaced"],
)
def test_files_as_people_save_them(tmp_path, name, content, save):
    assert [line.record for line in read(tmp_path, name, save(content))] == RECORDS


def test_what_is_skipped_is_reported(tmp_path, caplog):
    read(tmp_path, "p.txt", "Hello\n# Title\n")
    assert "p.txt:2: skipping lines that start with #" in caplog.text
    read(tmp_path, "p.jsonl", '{"prompt": "a"}\n{"prompt": "b", "max_tokens": 3}')
    assert "p.jsonl:2: the key 'max_tokens' is not read" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('\n{"prompt": "a"},', ":2: not valid JSON at column 16"),
        ('{"promt": "a"}', ":1: a line needs exactly one of .* did you mean 'prompt'"),
        ('{"prompt": "a", "prompt_token_ids": [1]}', ":1: a line needs exactly one of"),
        ('{"prompt": 7}', ":1: prompt must be a string"),
        ('{"prompt": ""}', ":1: prompt must be a string that is not empty"),
        ('[{"prompt": "a"}]', ":1: each line must be an object"),
        ('"a"\n"caf\u00e9"'.encode("cp1252"), ":2: this is not UTF-8"),
        pytest.param("[" * 100_000, ":1: the JSON is nested too deeply", id="nested"),
        ("\n\n", " holds no prompt"),
    ],
)
def test_a_bad_line_is_named(tmp_path, content, message):
    with pytest.raises(ValueError, match=r"p\.jsonl" + message):
        read(tmp_path, "p.jsonl", content)
