import pytest

from compiled_llm.requests.outputs import GRAMMAR_FAILED, LOGITS_NOT_FINITE, CompletionOutput
from compiled_llm.server.errors import ApiError
from compiled_llm.server.openai.handlers import complete


@pytest.mark.parametrize(("reason", "status"), [(LOGITS_NOT_FINITE, 500), (GRAMMAR_FAILED, 400)])
@pytest.mark.parametrize("fields", [{}, {"max_tokens": 0, "echo": True, "logprobs": 1}])
def test_an_output_that_failed_has_the_status_of_whoever_is_at_fault(frontend, reason, status, fields):
    reply = complete(frontend, {"prompt": "abc"} | fields, 0)
    output = reply.requests[0].take_output([])
    output.outputs = [CompletionOutput(0, "", [], None, [], "error", reason)]
    with pytest.raises(ApiError, match=reason) as failure:
        reply.whole([output])
    assert failure.value.status == status
