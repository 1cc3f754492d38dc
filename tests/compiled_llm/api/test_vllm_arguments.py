"""What scripts for vLLM pass, and the schemas that pydantic writes."""

import pathlib
from typing import Annotated, Literal

import pydantic
import pytest

from compiled_llm import AsyncEngineArgs, EngineArgs, SamplingParams
from compiled_llm.config.parser import Parser, add_engine_arguments, read_engine_arguments
from compiled_llm.config.server import FrontendConfig
from compiled_llm.config.vllm_options import UNSUPPORTED
from compiled_llm.engine.grammar_lark import lenient
from compiled_llm.tokenizer import Tokenizer
from tests.support.fake_engines import EOS, greedy, reference, script, tokens_of


def from_flags(flags):
    parser = Parser()
    add_engine_arguments(parser, AsyncEngineArgs)
    return read_engine_arguments(parser.parse_strictly(flags.split()), AsyncEngineArgs)


def test_an_option_that_we_lack_is_accepted_if_it_asks_for_nothing(tmp_path):
    EngineArgs("m", **dict.fromkeys(UNSUPPORTED))
    EngineArgs("m", swap_space=4, tokenizer_mode="auto", compilation_config={"cudagraph_copy_inputs": False})
    (path := tmp_path / "a.yaml").write_text(
        "tokenizer-mode: auto\ncpu-offload-gb: 0\nenable-prompt-embeds: false"
    )
    flags = f"--swap-space 4 --tokenizer_mode=auto --no-enable-prompt-embeds --config {path}"
    assert from_flags(f"{flags} --disable-custom-all-reduce m").model == "m"
    for flag in ("--tokenizer-mode mistral", "--enable-prompt-embeds", "--cpu-offload-gb=1"):
        with pytest.raises(ValueError, match="is an option of vLLM"):
            from_flags(f"m {flag}")
    with pytest.raises(ValueError, match="did you mean"):
        EngineArgs("m", max_modl_len=None)


@pytest.mark.parametrize("flags", ["m --served-model-name a b", "--served-model-name a b m"])
def test_several_served_names(flags):
    args = from_flags(flags)
    assert (args.model, args.build(FrontendConfig).served_model_name) == ("m", ["a", "b"])


def test_none_is_a_sampling_parameters_default():
    assert SamplingParams(temperature=None, top_p=None, n=None, ignore_eos=None) == SamplingParams()
    assert SamplingParams(max_tokens=None).max_tokens is None


def test_top_p_0_keeps_the_likeliest_token(make_llm):
    outputs = make_llm().generate([1, 2], greedy(temperature=2, top_p=0), tokenization_kwargs=None)
    assert tokens_of(outputs) == [reference([1, 2])]


def test_overridden_defaults_and_a_plugins_config(make_llm):
    given = from_flags("m --override-generation-config.temperature=0.5 --additional-config.a=1")
    llm = make_llm(override_generation_config=given.override_generation_config, additional_config={"a": 1})
    assert (llm.get_default_sampling_params().temperature, llm.config.additional_config) == (0.5, {"a": 1})
    for wrong in ({"temprature": 1}, {"temperature": 9}):
        with pytest.raises(ValueError, match="override_generation_config"):
            make_llm(override_generation_config=wrong)


def test_the_tokenizer_has_its_own_revision(make_llm, monkeypatch):
    revisions, init = [], Tokenizer.__init__
    monkeypatch.setattr(
        Tokenizer,
        "__init__",
        lambda self, name, revision, *rest: revisions.append(revision) or init(self, name),
    )
    make_llm(tokenizer_revision="v2")
    assert revisions == ["v2"]


def test_a_form_applies_after_the_thoughts_that_the_prompt_allows(make_llm):
    with make_llm(structured_outputs_config={"backend": "auto", "reasoning_parser": "qwen3"}) as llm:
        encode = llm.engine.requests.tokenizer_for("a test").encode
        params = SamplingParams(temperature=0, max_tokens=40, structured_outputs={"choice": ["yes"]})
        for prompt, thoughts in (("a", "<think>hm</think>"), ("<think>\n", "hm</think>"), ("</think>", "")):
            script(llm, encode(prompt), [*encode((thoughts or "<think>") + "yes"), EOS])
            assert llm.generate(prompt, params)[0].outputs[0].text == thoughts + "yes"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    tag: pydantic.UUID4


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    format: Annotated[pathlib.Path, pydantic.Field(json_schema_extra={"maxLength": 4})]


class Home(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


def closed(schema):
    for each in (schema, *schema["$defs"].values()):
        each["additionalProperties"] = False
    return schema


def test_the_schemas_of_pydantic(make_llm):
    with make_llm() as llm:
        form = {"json": closed(Home.model_json_schema())}
        (output,) = llm.generate("a", SamplingParams(n=8, seed=0, max_tokens=200, structured_outputs=form))
        assert {Home.model_validate_json(each.text).pet.kind for each in output.outputs} == {"cat", "dog"}

        unique = {"type": "array", "uniqueItems": True, "maxItems": 0}
        with pytest.raises(ValueError, match="uniqueItems"):
            llm.generate("a", SamplingParams(structured_outputs={"json": unique}))
        (output,) = llm.generate("a", SamplingParams(structured_outputs={"json": lenient(unique)}))
        assert output.outputs[0].text == "[]"
