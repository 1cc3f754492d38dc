import errno
from unittest import mock

import pytest

from compilation.options import config, option
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.parser import Parser, add_engine_arguments, read_engine_arguments


@config
class Keys:
    keys: list[str] = option([], "Keys.", several="KEY", secret=True)


class Args(EngineArgs):
    extra_configs = (Keys,)


@pytest.mark.parametrize(
    ("flags", "model", "keys"),
    [
        ("m --keys a b", "m", ["a", "b"]),
        ("--keys a b --model m", "m", ["a", "b"]),
        ("--model m --keys a m", "m", ["a"]),
        ("--model m --keys a b/c", "m", ["a", "b/c"]),
        ("--keys a m", "m", ["a"]),
        ("--keys a,b m", "m", ["a,b"]),
        ("--keys m a m --keys b", "m", ["m", "a", "b"]),
        ("--keys a b --seed 1 m", "m", ["a", "b"]),
        ("--config FILE --keys a b=c/d", "stored", ["a", "b=c/d"]),
        ("--config FILE --keys a stored", "stored", ["a"]),
        ("--config FILE --keys a org/other", "org/other", ["a"]),
        ("--config FILE --keys a .", ".", ["a"]),
    ],
)
def test_a_flag_with_several_values_leaves_the_model_out(yaml_file, flags, model, keys):
    parser = Parser()
    add_engine_arguments(parser, Args)
    path = str(yaml_file("model: stored"))
    namespace = parser.parse_strictly([path if word == "FILE" else word for word in flags.split()])
    args = read_engine_arguments(namespace, Args)
    assert (args.explicit_settings()["model"], args.build(Keys).keys) == (model, keys)


def test_a_secret_list_is_masked():
    assert "hunter2" not in repr([Keys(["hunter2"]), Args(keys=["hunter2"])])


def test_help_does_not_hide_a_full_disk():
    full = mock.Mock(**{"write.side_effect": OSError(errno.ENOSPC, "No space left on device")})
    with pytest.raises(OSError, match="No space"):
        Parser().print_help(full)
