import contextlib
import itertools
import sys
from collections import Counter
from unittest import mock

import pytest

from compiled_llm import SamplingParams
from tests.support.fake_engines import greedy, is_idle, reference, tokens_of
from tests.support.marks import slow

TRACED = ("compiled_llm.engine", "compiled_llm.api.llm", "kv.", "tests.support.fake_runner")


def interrupted(action, line, visits):
    """Raises Ctrl-C on a visit to the nth distinct line. Returns whether it did, and the line count."""
    counts = {}

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith(TRACED):
            return None
        if event == "line":
            index, count = counts.get((frame.f_code, frame.f_lineno), (len(counts), 0))
            counts[frame.f_code, frame.f_lineno] = (index, count + 1)
            if (index, count + 1) == (line, visits):
                raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True, len(counts)
    finally:
        sys.settrace(previous)
    return False, len(counts)


@pytest.mark.parametrize("visits", [1, slow(3)])
def test_ctrl_c_on_any_line_leaves_a_working_engine(make_llm, visits):
    llm = make_llm(num_gpu_blocks_override=5, max_num_batched_tokens=8, max_num_seqs=4)
    params = [greedy(5), SamplingParams(n=2, max_tokens=4, seed=0)]
    num_interrupts = 0
    for line in itertools.count():
        # New tokens each time, so that a block which was hashed but not written holds something else.
        prompts = [[line % 200, line // 200, 2, 3, 4, index] for index in range(2)]
        struck, num_lines = interrupted(
            lambda prompts=prompts: llm.generate(prompts, params, use_tqdm=False), line, visits
        )
        num_interrupts += struck
        assert is_idle(llm)
        assert tokens_of(llm.generate(prompts[0], greedy(2), use_tqdm=False)) == [reference(prompts[0], 2)]
        if line > num_lines:
            break
    assert num_interrupts > 250


def joined(deltas):
    """The tokens, text, number of scores and last finish reason of each output of a stream."""
    parts = sorted((each for delta in deltas for each in delta.outputs), key=lambda each: each.index)
    outputs = [list(group) for _, group in itertools.groupby(parts, lambda each: each.index)]
    return deltas[-1].prompt_logprobs, [
        (
            [token_id for each in output for token_id in each.token_ids],
            "".join(each.text for each in output),
            [entry for each in output for entry in each.logprobs],
            output[-1].finish_reason,
        )
        for output in outputs
    ]


@pytest.mark.parametrize("stride", [17, slow(1)])
def test_ctrl_c_on_any_line_of_a_step_never_cuts_another_calls_output(make_llm, stride):
    llm = make_llm(max_num_batched_tokens=4, max_num_seqs=4, enable_prefix_caching=False)
    prompt, params = [1, 2, 3, 4, 5], SamplingParams(n=2, max_tokens=3, seed=0, logprobs=0, prompt_logprobs=0)
    expected, ends = joined(list(llm.stream(prompt, params))), Counter()
    for line in itertools.count(step=stride):
        stream = llm.stream([[9], prompt], [greedy(1), params])
        next(stream)  # The prompt is now half computed.
        _, num_lines = interrupted(lambda: llm.generate([6], greedy(2), use_tqdm=False), line, 1 + line % 3)
        try:
            assert joined(list(stream)) == expected
            ends["whole"] += 1
        except RuntimeError as error:
            assert "was lost" in str(error)
            ends["raised"] += 1
        assert is_idle(llm)
        if line > num_lines:
            break
    assert ends["whole"] > 2 * ends["raised"] > 0


@pytest.mark.parametrize(
    ("error", "times", "goes_on"),
    [(KeyboardInterrupt, 3, True), (MemoryError, 1, True), (MemoryError, 2, False)],
)
def test_a_stream_outlives_a_step_that_raises_unless_it_may_be_the_cause(make_llm, error, times, goes_on):
    llm = make_llm()
    stream = llm.stream([1], greedy(20))
    first = next(stream)
    with mock.patch.object(llm.runner, "submit", side_effect=error):
        for _ in range(times):
            with pytest.raises(error):
                llm.generate([2], greedy())
    with contextlib.nullcontext() if goes_on else pytest.raises(RuntimeError, match="was lost"):
        assert list(itertools.chain(*tokens_of([first, *stream]))) == reference([1], 20)
    assert is_idle(llm)


def test_a_stream_closed_in_the_middle_of_a_step_disturbs_no_other_request(make_llm):
    llm = make_llm()
    stream = llm.stream([1], greedy(50))
    next(stream)
    model = llm.runner.logits_after
    # As the garbage collector would.
    llm.runner.logits_after = lambda context: stream.close() or model(context)
    assert tokens_of(llm.generate([2], greedy())) == [reference([2])]
    assert is_idle(llm)
