from unittest import mock

import pytest
import torch

from model_executor.kernels.cpu import library
from tests.support.engines import start


@pytest.mark.compiles
def test_a_start_fetches_the_libraries_that_the_model_calls_and_others_come_on_demand(tiny_llama):
    def fetched():
        return sorted(call.args[1][0] for call in fetch.call_args_list)

    with (
        mock.patch.dict(library.kernels, clear=True),
        mock.patch.object(library, "_library", wraps=library._library) as fetch,
        start(tiny_llama, {"mode": 0}),
    ):
        assert fetched() == ["attention.cpp", "bfloat.cpp", "bfloat_packing.cpp", "rows.cpp"]
        assert [name for name in library.kernels if "attention" in name] == ["paged_attention_float32"]
        fetch.reset_mock()
        values, indices = torch.ops.compiled_llm.top_k.cpu(torch.tensor([[1.0, 3.0, 2.0]]), 2)
        assert (values.tolist(), indices.tolist(), fetched()) == ([[3, 2]], [[1, 2]], ["moe.cpp"])
