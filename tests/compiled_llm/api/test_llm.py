import json
import logging
import shutil
import sys

import numpy as np
import pytest
import torch

from compilation.errors import CompilerNotFoundError
from compiled_llm import CompiledLLM, RequestError, SamplingParams, TokensPrompt
from compiled_llm.api import startup
from compiled_llm.engine import metrics
from tests.support.fake_engines import VOCAB, greedy, is_idle, metric, reference, script, tokens_of
from tests.support.fake_runner import FakeRunner, logits_after

CONVERSATION = [{"role": "user", "content": "Hi"}]


def test_every_form_of_prompt_gives_the_same_output(make_llm):
    llm = make_llm()
    ids = llm.get_tokenizer().encode("Hello")
    forms = ["Hello", {"prompt": "Hello"}, TokensPrompt(prompt_token_ids=np.array(ids)), ids]
    outputs = llm.generate(forms, greedy()) + [llm.generate(form, greedy())[0] for form in forms]
    assert tokens_of(outputs) == [reference(ids)] * 8
    assert [output.prompt for output in outputs[:4]] == ["Hello", "Hello", None, None]
    assert len({output.request_id for output in outputs}) == 8
    assert outputs[0].outputs[0].text == llm.get_tokenizer().decode(reference(ids), skip_special_tokens=True)
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ("\ud800", {}, "surrogate"),
        (None, {}, "must be a string"),
        ([1, 2.5], {}, "only integers"),
        ({"prompt_tokens_ids": [1]}, {}, "did you mean 'prompt_token_ids'"),
        ([1, -1], {}, "prompt has the id -1"),
        ([VOCAB], {}, f"prompt has the id {VOCAB}"),
        ([1], {"stop_token_ids": [-1]}, "stop_token_ids has the id -1"),
        ([1], {"logit_bias": {VOCAB: 1}}, f"logit_bias has the id {VOCAB}"),
        ([1], {"allowed_token_ids": [VOCAB]}, "allowed_token_ids has the id"),
        ([1], {"allowed_token_ids": [3], "stop_token_ids": [3], "min_tokens": 1}, "rule out every one"),
        ([1], {"logprobs": 21}, "max_logprobs=20"),
        ([1], {"prompt_logprobs": -1}, "max_logprobs=20"),
    ],
)
def test_a_bad_request_is_refused_by_position_and_disturbs_nothing(make_llm, prompt, options, message):
    llm = make_llm()
    healthy = llm.stream([9], greedy())
    deltas = [next(healthy)]
    with pytest.raises(RequestError, match=rf"prompts\[1\]: .*{message}"):
        llm.generate([[1], prompt], [greedy(), greedy(**options)])
    assert [token_id for (token_id,) in tokens_of([*deltas, *healthy])] == reference([9])
    assert metric(llm, "prompt_tokens").value == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate("a", [greedy()] * 2), "2 entries for 1 prompts"),
        (lambda llm: llm.generate("a", {"temperature": 0}), "must be a SamplingParams"),
        (lambda llm: llm.generate("a", priority=1), "scheduling_policy='priority'"),
        (lambda llm: llm.generate("a", lora=None), "no argument 'lora'"),
        (lambda llm: llm.stream(""), "empty"),
        (lambda llm: llm.chat(CONVERSATION, chat_templat="x"), "did you mean 'chat_template'"),
        (lambda llm: llm.chat([]), "non-empty list"),
        (lambda llm: llm.chat("Hi"), "list of messages"),
        (lambda llm: llm.chat([{"role": "user"}]), "content must be"),
        (lambda llm: llm.chat([{"role": "user", "content": [{"type": "input_audio"}]}]), "content part"),
        (lambda llm: llm.chat(CONVERSATION, chat_template="{% if %}"), "cannot render"),
        (lambda llm: llm.chat(CONVERSATION, continue_final_message=True), "add_generation_prompt=False"),
    ],
)
def test_a_bad_call_names_its_cause(make_llm, call, message):
    with pytest.raises(RequestError, match=message):
        call(make_llm())


def test_chat_applies_the_template(make_llm):
    llm = make_llm()
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    outputs = llm.chat(CONVERSATION, greedy()) + llm.chat([CONVERSATION, in_parts], greedy())
    assert [output.prompt for output in outputs] == ["<s>user\nHi</s><s>assistant\n"] * 3
    assert tokens_of(outputs) == [reference(llm.get_tokenizer().encode(outputs[0].prompt))] * 3
    (own,) = llm.render_chat(CONVERSATION, chat_template="{{ mood }}", chat_template_kwargs={"mood": "calm"})
    assert own["prompt"] == "calm"


def test_without_a_tokenizer_ids_work_and_text_is_refused(make_llm):
    llm = make_llm(skip_tokenizer_init=True)
    completion = llm.generate([1, 2], greedy())[0].outputs[0]
    assert (completion.token_ids, completion.text) == (reference([1, 2]), "")
    for prompt, params in (("a", greedy()), ([1], greedy(stop="a")), ([1], greedy(bad_words=["a"]))):
        with pytest.raises(RequestError, match="skip_tokenizer_init"):
            llm.generate(prompt, params)


def test_the_models_sampling_defaults_apply_only_when_none_are_given(make_llm, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "max_new_tokens": 5}))
    llm = make_llm(folder)
    assert tokens_of(llm.generate([1])) == [reference([1], 5)]
    assert tokens_of(llm.generate([1], SamplingParams(max_tokens=5))) != [reference([1], 5)]
    assert make_llm(folder, generation_config="vllm").get_default_sampling_params() == SamplingParams()
    assert make_llm(generation_config=str(folder)).get_default_sampling_params().top_k == 1


def test_a_seeded_request_depends_on_nothing_else(make_llm):
    params = SamplingParams(
        seed=7, top_p=0.9, top_k=50, frequency_penalty=0.5, max_tokens=20, ignore_eos=True, logprobs=2
    )
    alone = make_llm().generate([1, 2, 3], params)[0].outputs
    crowded = make_llm(num_gpu_blocks_override=9, max_num_batched_tokens=5, max_num_seqs=5, seed=3)
    others = [SamplingParams(max_tokens=20, ignore_eos=True)] * 4
    assert crowded.generate([[4], [5], [6], [7], [1, 2, 3]], [*others, params])[-1].outputs == alone
    assert metric(crowded, "num_preemptions").value > 0
    params.seed = 8
    assert crowded.generate([1, 2, 3], params)[0].outputs != alone


def test_logprobs_survive_chunking_preemption_and_a_cached_prompt(make_llm):
    llm = make_llm(num_gpu_blocks_override=7, max_num_batched_tokens=3, max_num_seqs=3)
    prompt = list(range(20, 38))
    llm.generate(prompt, greedy(1))
    output = llm.generate([[1, 2], prompt], [greedy(20), greedy(4, logprobs=2, prompt_logprobs=2)])[1]
    assert metric(llm, "num_preemptions").value > 0

    completion = output.outputs[0]
    tokens, tables = prompt + completion.token_ids, output.prompt_logprobs + completion.logprobs
    assert tables[0] is None and len(tables) == len(tokens)
    for position in range(1, len(tokens)):
        expected = torch.from_numpy(logits_after(tokens[:position], VOCAB)).log_softmax(0)
        order = expected.argsort(descending=True).tolist()
        assert set(tables[position]) == {tokens[position], *order[:2]}
        for token_id, entry in tables[position].items():
            assert (entry.logprob, entry.rank) == (
                pytest.approx(expected[token_id]),
                order.index(token_id) + 1,
            )
    chosen = zip(completion.logprobs, completion.token_ids, strict=True)
    assert completion.cumulative_logprob == pytest.approx(sum(table[each].logprob for table, each in chosen))


def test_streamed_deltas_of_several_prompts_add_up_to_the_outputs(make_llm):
    llm, prompts = make_llm(), ["one", "two"]
    params = SamplingParams(n=2, seed=0, max_tokens=30)
    texts, finished = {}, []
    for delta in llm.stream(prompts, params):
        assert delta.prompt_index not in finished
        finished += [delta.prompt_index] * delta.finished
        for part in delta.outputs:
            texts[delta.prompt_index, part.index] = (
                texts.get((delta.prompt_index, part.index), "") + part.text
            )
    outputs = llm.generate(prompts, params)
    assert texts == {(each.prompt_index, part.index): part.text for each in outputs for part in each.outputs}
    assert sorted(finished) == [0, 1]


def test_leaving_a_stream_aborts_running_and_waiting_requests(make_llm):
    llm = make_llm(max_num_seqs=1)
    for _ in llm.stream([[1], [2]], SamplingParams(n=2, max_tokens=50, ignore_eos=True)):
        assert not is_idle(llm) and not llm.reset_prefix_cache()
        break
    assert is_idle(llm)
    assert metric(llm, "request_success", finished_reason="abort").value == 4
    assert tokens_of(llm.generate([3], greedy())) == [reference([3])]


def test_metrics_count_what_was_generated(make_llm):
    llm = make_llm()
    times = llm.generate([[1, 2, 3], [4]], [greedy(5), greedy(2)])[0].metrics
    assert times.arrival_time <= times.first_scheduled_time <= times.first_token_time <= times.finished_time
    assert (metric(llm, "prompt_tokens").value, metric(llm, "generation_tokens").value) == (4, 7)
    assert metric(llm, "inter_token_latency_seconds").count == 5
    lengths = metric(llm, "request_generation_tokens")
    assert (lengths.sum, [lengths.buckets[bound] for bound in ("1.0", "2.0", "+Inf")]) == (7, [0, 1, 2])


@pytest.mark.parametrize("disabled", [False, True])
def test_throughput_is_logged_unless_disabled(make_llm, monkeypatch, caplog, disabled):
    monkeypatch.setattr(metrics, "_LOG_INTERVAL_SECONDS", 1e-9)
    with caplog.at_level(logging.INFO, "compiled_llm"):
        make_llm(disable_log_stats=disabled).generate([1], greedy())
    assert ("output tokens/s" in caplog.text) != disabled


def test_progress_goes_to_stderr_and_only_to_a_terminal(make_llm, capsys, monkeypatch):
    llm = make_llm()
    llm.generate([1], greedy())
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    llm.generate([1], greedy(), use_tqdm=False)
    assert "Generating" not in capsys.readouterr().err
    llm.generate([[1], [2]], greedy())
    captured = capsys.readouterr()
    assert "2/2" in captured.err and not captured.out


def test_a_closed_engine_ends_its_streams_and_refuses_requests(make_llm):
    with make_llm() as llm:
        stream = llm.stream([1], greedy(50))
        next(stream)
    assert llm.runner.closed
    assert [delta.outputs[0].finish_reason for delta in stream] == ["abort"]
    with pytest.raises(RequestError, match="closed"):
        llm.generate([1])


def test_with_no_compiler_only_the_default_level_falls_back(tiny_llama, monkeypatch, caplog):
    def start_runner(config):
        if config.optimization_level:
            raise CompilerNotFoundError("install g++")
        return FakeRunner(8, 16, VOCAB)

    monkeypatch.setattr(startup, "start_runner", start_runner)
    assert CompiledLLM(tiny_llama, device="cpu").config.optimization_level == 0
    assert "install g++" in caplog.text
    with pytest.raises(CompilerNotFoundError):
        CompiledLLM(tiny_llama, device="cpu", optimization_level=2)


def test_chat_reads_a_template_file_and_prepares_messages_as_the_server_does(make_llm, tmp_path):
    llm, path = make_llm(), tmp_path / "t.jinja"
    path.write_text("{% generation %}{{ messages[0].tool_calls[0].function | tojson }}{% endgeneration %}")
    for arguments in ('{"a": 1}', {"a": 1}):
        messages = [{"role": "assistant", "tool_calls": [{"function": {"arguments": arguments}}]}]
        assert llm.render_chat(messages, chat_template=str(path))[0]["prompt"] == '{"arguments": {"a": 1}}'
    with pytest.raises(RequestError, match="role must be one of"):
        llm.chat([{"role": "usr", "content": "Hi"}])
    with pytest.raises(RequestError, match="cannot read"):
        llm.chat(CONVERSATION, chat_template=str(tmp_path / "absent.jinja"))


def test_only_prompts_with_the_same_cache_salt_share_a_prefix(make_llm):
    llm, prompt = make_llm(), {"prompt_token_ids": list(range(9))}
    salts = [{"cache_salt": "a"}, {"cache_salt": "b"}, {}, {"cache_salt": "a"}, {}]
    cached = [llm.generate(prompt | salt, greedy(), use_tqdm=False)[0].num_cached_tokens for salt in salts]
    assert cached == [0, 0, 0, 8, 8]
    with pytest.raises(RequestError, match="cache_salt must be a string"):
        llm.generate(prompt | {"cache_salt": ""})


def test_a_chat_reply_drops_the_space_before_its_first_word_and_a_completion_keeps_it(make_llm, tmp_path):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"?": 0, "\u2581At": 1, "\u2581dawn": 2}, "?"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template="{{ 'When' }}").save_pretrained(tmp_path)
    llm = make_llm(tokenizer=str(tmp_path))
    script(llm, [0], [1, 2])
    assert llm.generate("When", greedy(2))[0].outputs[0].text == " At dawn"
    assert llm.chat(CONVERSATION, greedy(2))[0].outputs[0].text == "At dawn"
