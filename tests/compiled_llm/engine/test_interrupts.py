import itertools
import sys

import pytest

from compiled_llm import SamplingParams
from tests.support.fake_engines import greedy, is_idle, reference, tokens_of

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


@pytest.mark.parametrize("visits", [1, 3])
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


def test_a_failed_step_aborts_other_streams_instead_of_hanging_them(make_llm, monkeypatch):
    llm = make_llm()
    stream = llm.stream([1], greedy(50))
    next(stream)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(llm.runner, "submit", lambda step: 1 / 0)
        llm.generate([2], greedy())
    assert [delta.outputs[0].finish_reason for delta in stream] == ["abort"]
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
