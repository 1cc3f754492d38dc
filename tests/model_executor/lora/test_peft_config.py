import json
import shutil

import pytest

from compiled_llm.requests.lora_request import LoRARequest
from model_executor.checkpoint import Checkpoint
from model_executor.lora.peft_config import PeftConfig
from model_executor.models.registry import read_spec


def test_names_on_the_hub_tell_a_relative_from_a_stranger(tiny_llama):
    spec = read_spec(Checkpoint(tiny_llama))
    config = PeftConfig(json.dumps({"base_model_name_or_path": "maker/Fox-7B"}).encode())
    for relative in ("maker/Fox-7B", "mirror/fox-7b", "other/Fox-7B-w4a16", tiny_llama):
        config.check_base(relative, spec)
    with pytest.raises(ValueError, match="another base model, 'maker/Fox-7B'"):
        config.check_base("maker/Owl-7B", spec)


def test_another_folder_of_the_same_name_gets_a_warning(tiny_llama, tmp_path, caplog):
    first, second = (str(shutil.copytree(tiny_llama, tmp_path / run / "final")) for run in "ab")
    config, spec = (
        PeftConfig(json.dumps({"base_model_name_or_path": first}).encode()),
        read_spec(Checkpoint(first)),
    )
    config.check_base(first, spec)
    assert not caplog.text
    config.check_base(second, spec)
    assert "is used on" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "field"),
    [((1, 1, "a"), "lora_name"), (("a", 0, "a"), "lora_int_id"), (("a", 1), "lora_path")],
)
def test_request_checks_its_fields(arguments, field):
    with pytest.raises(ValueError, match=field):
        LoRARequest(*arguments)
