from typing import Any

import pytest

from compilation.option_types import Text
from compilation.options import config, option


@config
class Example:
    share: float = option(0.5, "Help.", maximum=1)
    name: str = option("", "Help.")
    extra: dict[str, Any] = option({}, "Help.")


@pytest.mark.parametrize(
    ("text", "value"),
    [("8k", 8000), (".5", 0.5), ("yes", True), ("n", "n"), ("nan", "nan"), ("a\udcff", "a\udcff")],
)
def test_untyped_text_is_read_as_what_it_looks_like(text, value):
    read = Example(extra={"key": Text(text)}).extra["key"]
    assert (read, type(read)) == (value, type(value))


def test_a_string_keeps_bytes_that_are_not_utf_8():
    assert Example(name=Text("a\udcff")).name == "a\udcff"


@pytest.mark.parametrize(("value", "message"), [(2, "at most 1"), (True, "a number"), (10**400, "a number")])
def test_a_bad_number_is_refused_in_our_words(value, message):
    with pytest.raises(ValueError, match=f"^share must be {message}; got {value}$"):
        Example(share=value)
