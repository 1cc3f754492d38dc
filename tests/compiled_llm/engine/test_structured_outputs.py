import copy
import json
import re
import shutil
from operator import attrgetter

import jsonschema
import psutil
import pytest
import tokenizers

from compiled_llm import RequestError, SamplingParams, StructuredOutputsParams
from tests.support.fake_engines import EOS, greedy, is_idle, reference, script, tokens_of

SHORT = {"type": "string", "maxLength": 6}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SCHEMAS = [
    {"type": "boolean"},
    {"type": "null"},
    {"const": {"a": [1, "é"]}},
    {"enum": ["red", 3, None, 'a "quote"']},
    {"type": "integer", "minimum": -40, "exclusiveMaximum": 17},
    {"type": "integer", "multipleOf": 7, "minimum": 0, "maximum": 999},
    {"type": "number", "minimum": 0.5, "maximum": 1.5},
    {"type": "string", "minLength": 2, "maxLength": 5},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "uuid"},
    {"type": ["string", "null"], "maxLength": 3},
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 5},
    {"type": "array", "prefixItems": [DIGIT, SHORT], "items": False, "minItems": 2},
    {"anyOf": [DIGIT, record(a=SHORT)]},
    {"oneOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"})]},
    {"allOf": [{"type": "integer", "minimum": 5}, {"maximum": 8}]},
    record(name=SHORT, age=DIGIT),
    record(a=DIGIT, b=SHORT) | {"required": ["b"]},
    record(rows={"type": "array", "items": record(x=DIGIT), "maxItems": 3}),
    record(**{"naïve key": {"$ref": "#/$defs/d"}}) | {"$defs": {"d": DIGIT}},
    record(next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
]


def shaped(n=3, **form):
    return SamplingParams(n=n, seed=0, max_tokens=200, structured_outputs=StructuredOutputsParams(**form))


def test_every_finished_reply_fits_its_schema_in_one_preempting_batch(make_llm):
    llm = make_llm(num_gpu_blocks_override=56)
    all_params = [greedy(), *(shaped(json=schema) for schema in SCHEMAS)]
    free, *outputs = llm.generate([[1, 2, 3]] * len(all_params), all_params)
    assert free.outputs[0].token_ids == reference([1, 2, 3])
    for schema, output in zip(SCHEMAS, outputs, strict=True):
        finished = [each.text for each in output.outputs if each.finish_reason == "stop"]
        assert finished, schema
        for text in finished:
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    assert is_idle(llm) and llm._engine.stats.num_preemptions


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"[a-c]{2}/\d"}, r"[a-c]{2}/\d"),
        ({"choice": ["a.b", "é😀", '"\\\n']}, 'a\\.b|é😀|"\\\\\n'),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'root ::= "n=" [0-9]'}, "n=[0-9]"),
        ({"json": '{"type": "boolean"}'}, "true|false"),
    ],
)
def test_the_other_forms(make_llm, form, pattern):
    (output,) = make_llm().generate("x", shaped(n=8, **form))
    assert all(re.fullmatch(pattern, each.text) for each in output.outputs)


def test_a_grammar_that_proves_too_complex_ends_only_its_request(make_llm):
    llm = make_llm()
    # A row of the parser holds 2,000 items.
    wide = shaped(n=1, grammar="start: /[bc]/ /[de]/ x\nx: " + " | ".join(f'"a" "{i}"' for i in range(2100)))
    failed, free = llm.generate([[1], [2]], [wide, greedy(50)])
    assert failed.outputs[0].finish_reason == "error"
    assert free.outputs[0].token_ids == reference([2], 50) and is_idle(llm)


def test_others_step_while_masks_are_late_and_no_output_changes(make_llm):
    params = SamplingParams(n=4, structured_outputs={"regex": "[a-z]{8}"})
    with make_llm() as llm:
        (expected,) = llm.generate([1], params)
    with make_llm() as llm:
        llm.engine.requests.prepare(params)
        parent = psutil.Process(llm.engine.requests.grammars._pool._process.pid)
        (worker,) = parent.children()
        outputs = []
        llm.engine.add(llm.engine.requests.create([1], params), outputs.append)
        worker.suspend()
        try:
            assert tokens_of(llm.generate([2], greedy(50))) == [reference([2], 50)] and not outputs
        finally:
            worker.resume()
        while not outputs:
            llm.engine.step()
        assert outputs[0].outputs == expected.outputs
        assert not any(each.users for each in llm.engine.requests.grammars._pool._workers.values())
    assert not parent.is_running() and not worker.is_running()


def test_equal_parameters_share_what_is_made_of_them(make_llm):
    requests = make_llm().engine.requests

    def twice(**options):
        return (requests.create([1], SamplingParams(**copy.deepcopy(options))).completions[0] for _ in "ab")

    one, other = twice(
        bad_words=["ab"], logit_bias={3: 1}, allowed_token_ids=[3], stop="x", stop_token_ids=[4]
    )
    rules = ("bad_words", "stop_token_ids", "sampling.logit_bias", "sampling.allowed_token_ids")
    for read in map(attrgetter, ("_stops", *(f"sequence.rules.{name}" for name in rules))):
        assert read(one) and read(one) is read(other)
    one, other = (each.sequence.grammar for each in twice(structured_outputs={"json": record(a=DIGIT)}))
    assert one._checked is other._checked and one._worker is None


@pytest.mark.parametrize("special", [False, True])
def test_reasoning_tags_may_be_tokens_of_their_own(make_llm, tiny_llama, tmp_path, special):
    path = str(shutil.copytree(tiny_llama, tmp_path / "model") / "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer.add_tokens([tokenizers.AddedToken(tag, special=special) for tag in ("<think>", "</think>")])
    tokenizer.save(path)
    llm = make_llm(tmp_path / "model")
    script(llm, [1], [*tokenizer.encode("<think>hm</think>no").ids, EOS])
    structure = {"choice": ["yes"], "reasoning": "optional"}
    (output,) = llm.generate(
        [1], SamplingParams(temperature=0, structured_outputs=structure, skip_special_tokens=False)
    )
    assert output.outputs[0].text == "<think>hm</think>yes"


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"regexp": "a"}, "did you mean 'regex'"),
        ({"choice": []}, "non-empty list"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be compiled"),
        ({"grammar": "root ::= ("}, "cannot be compiled"),
        ({"grammar": 'root ::= "a'}, "cannot be read"),
        ({"grammar": "root ::= other"}, "no rule 'other'"),
        ({"json": {"const": {1, 2}}}, "cannot be read"),
    ],
)
def test_a_bad_structure_is_refused(make_llm, form, message):
    with pytest.raises(RequestError, match=message):
        make_llm().generate("x", SamplingParams(structured_outputs=form))


def test_an_unknown_keyword_is_named():
    with pytest.raises(RequestError, match="did you mean 'regex'"):
        StructuredOutputsParams(regx="a")
