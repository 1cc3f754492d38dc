"""Every causal LM type of Transformers is right or clearly refused, as docs/models.md says."""

import re
from pathlib import Path

import pytest

from model_executor.checkpoint import CheckpointError
from model_executor.models.importer.origins import Refusal
from tests.support import oracle, zoo

DOCS = (Path(__file__).parents[2] / "docs/models.md").read_text()


def listed(heading):
    section = DOCS.partition(f"\n### {heading}\n")[2].partition("\n#")[0]
    return set(re.findall(r"`([\w-]+)`", section)) & set(zoo.TYPES)


RIGHT, REFUSED, UNTESTED = map(listed, ["Types that run", "Types that are refused", "Untested types"])


def test_the_docs_list_each_type_once():
    assert sorted([*RIGHT, *REFUSED, *UNTESTED]) == zoo.TYPES
    assert len(RIGHT) >= 90


@pytest.mark.slow
@pytest.mark.parametrize("model_type", sorted(set(zoo.TYPES) - REFUSED - UNTESTED))
def test_a_type_gives_what_transformers_gives(tmp_path, model_type):
    model = zoo.save(tmp_path, model_type)
    with zoo.start(model) as llm:
        oracle.assert_float32_promise(model, zoo.generate(llm))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", sorted(REFUSED))
def test_a_type_is_refused_with_a_reason(tmp_path, model_type):
    model = zoo.save(tmp_path, model_type)
    with pytest.raises(CheckpointError, match="cannot be imported") as raised:
        zoo.start(model)
    assert isinstance(raised.value.__cause__, Refusal)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", sorted(UNTESTED))
def test_transformers_cannot_run_an_untested_type_at_the_sizes_of_the_zoo(tmp_path, model_type):
    with pytest.raises(Exception):  # noqa: B017 - each fails in its own way
        zoo.save(tmp_path, model_type)
