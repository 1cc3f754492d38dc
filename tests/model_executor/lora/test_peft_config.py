import json
import shutil

import pytest

from compiled_llm.requests.lora_request import LoRARequest
from model_executor.lora.peft_config import PeftConfig


def test_the_name_of_another_base_only_gets_a_warning(caplog):
    config = PeftConfig(json.dumps({"base_model_name_or_path": "maker/Fox-7B"}).encode())
    for same in ("maker/Fox-7B", "mirror/fox-7b"):
        config.warn_of_another_base(same)
    assert not caplog.text
    config.warn_of_another_base("maker/Owl-7B")
    assert "'maker/Fox-7B' is used on 'maker/Owl-7B'" in caplog.text


def test_another_folder_of_the_same_name_gets_a_warning(tiny_llama, tmp_path, caplog):
    first, second = (str(shutil.copytree(tiny_llama, tmp_path / run / "final")) for run in "ab")
    config = PeftConfig(json.dumps({"base_model_name_or_path": first}).encode())
    config.warn_of_another_base(first)
    assert not caplog.text
    config.warn_of_another_base(second)
    assert "is used on" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "field"),
    [((1, 1, "a"), "lora_name"), (("a", 0, "a"), "lora_int_id"), (("a", 1), "lora_path")],
)
def test_request_checks_its_fields(arguments, field):
    with pytest.raises(ValueError, match=field):
        LoRARequest(*arguments)
