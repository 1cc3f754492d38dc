import json
import shutil

import pytest
from tokenizers import Tokenizer

from compiled_llm import SamplingParams
from tests.support.fake_engines import EOS, greedy, is_idle, script

PROMPT = [5]


@pytest.fixture
def model(tiny_llama, tmp_path):
    """Has tokens of several characters, and a second end-of-sequence id."""
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["EN", "D!", "p;q.", "abc"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, 7]}))
    return folder


@pytest.fixture
def run(make_llm, model):
    """Returns the completion and the streamed pieces of text, having checked that the two agree."""
    llm, tokenizer = make_llm(model), Tokenizer.from_file(str(model / "tokenizer.json"))

    def run(tokens, **options):
        script(
            llm, PROMPT, [each if isinstance(each, int) else tokenizer.token_to_id(each) for each in tokens]
        )
        params = SamplingParams(**{"temperature": 0, "max_tokens": len(tokens)} | options)
        whole = llm.generate(PROMPT, params)[0].outputs[0]
        deltas = [output.outputs[0] for output in llm.stream(PROMPT, params)]
        assert "".join(delta.text for delta in deltas) == whole.text
        assert [token_id for delta in deltas for token_id in delta.token_ids] == whole.token_ids
        assert (deltas[-1].finish_reason, deltas[-1].stop_reason) == (whole.finish_reason, whole.stop_reason)
        assert is_idle(llm)
        return whole, [delta.text for delta in deltas]

    return run


def test_the_start_of_a_stop_string_is_not_streamed(run):
    whole, pieces = run(["x", "EN", "D!", "y"], stop="END")
    assert pieces == ["x", "", ""]
    assert (whole.finish_reason, whole.stop_reason, len(whole.token_ids)) == ("stop", "END", 3)


def test_text_that_only_looked_like_a_stop_is_released(run):
    assert run(["x", "EN", "y", "EN"], stop="END")[1] == ["x", "", "ENy", "EN"]


@pytest.mark.parametrize(
    ("token", "stops", "text", "reason"),
    [("p;q.", [".", ";"], "p", ";"), ("abc", ["abc", "b"], "a", "b"), ("abc", ["c", "bc"], "a", "bc")],
)
def test_the_stop_that_the_text_completes_first_wins(run, token, stops, text, reason):
    whole, _ = run([token], stop=stops)
    assert (whole.text, whole.finish_reason, whole.stop_reason) == (text, "stop", reason)


def test_a_stop_can_be_kept_in_the_text(run):
    assert run(["x", "EN", "D!"], stop="END", include_stop_str_in_output=True)[0].text == "xEND"
    assert run(["x", 0, "y"], stop_token_ids=[0], include_stop_str_in_output=True)[0].text == "x!"


def test_a_stop_token_is_in_the_ids_but_not_the_text(run):
    whole, _ = run(["x", 0, "y"], stop_token_ids=[0], ignore_eos=True)
    assert (whole.text, whole.token_ids[1:], whole.stop_reason) == ("x", [0], 0)


@pytest.mark.parametrize("eos", [EOS, 7])
def test_either_eos_id_stops_unless_ignored(run, eos):
    whole, _ = run(["x", eos, "y"])
    assert (whole.text, whole.finish_reason, whole.stop_reason) == ("x", "stop", None)
    whole, _ = run(["x", eos, "y"], ignore_eos=True)
    assert (whole.token_ids[1], whole.text[-1], whole.finish_reason) == (eos, "y", "length")


def test_min_tokens_holds_back_every_kind_of_stop(run):
    assert run([EOS] * 6, min_tokens=3)[0].token_ids == [0, 0, 0, EOS]
    assert run([9] * 6, min_tokens=2, stop_token_ids=[9])[0].token_ids == [0, 0, 9]
    assert run(["x"] * 6, min_tokens=2, stop="x")[0].text == "xx"


def test_special_tokens_show_only_on_request(run):
    assert run(["x", "<s>", "y"])[0].text == "xy"
    assert run(["x", "<s>", "y"], skip_special_tokens=False)[0].text == "x<s>y"


def test_an_id_beyond_the_tokenizer_has_no_text(run):
    whole, _ = run(["x", 300, "y"], logprobs=0)
    assert (whole.text, whole.logprobs[1][300].decoded_token) == ("xy", "")


def test_a_bad_word_is_banned_only_where_it_would_be_completed(run):
    assert run(["y", "x", "y", "z"], bad_words=["xy", "z"])[0].text == "yx!!"


def test_an_output_cut_inside_a_character_ends_with_the_replacement_mark(make_llm):
    llm = make_llm()
    script(llm, PROMPT, llm.get_tokenizer().encode("a😀"))
    assert llm.generate(PROMPT, greedy(3))[0].outputs[0].text == "a\ufffd"
