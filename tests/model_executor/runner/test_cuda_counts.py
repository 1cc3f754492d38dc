"""What a decode step asks of a GPU, counted through the stand-ins. No Triton kernel runs."""

import json
from collections import Counter

import pytest
import torch

from compilation.torch_internals import OpInterceptor, is_composite
from compiled_llm import CompiledLLM, SamplingParams
from model_executor.runner.device_inputs import DeviceInputs
from tests.gpu.stages.sizes import FULL

pytest.importorskip("triton")
pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, make test-gpu runs the real thing"),
    pytest.mark.compiles,
]

from triton.runtime.interpreter import InterpretedFunction  # noqa: E402

from model_executor.kernels.triton import attention  # noqa: E402
from tests.support.stand_ins import cuda_graph  # noqa: E402

aten = torch.ops.aten
SAMPLED = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.1, "seed": 1}


class Launches(OpInterceptor):
    """Counts each op that is neither a view nor an allocation as a launch, and each that reads an array of
    the host's as an upload."""

    def __init__(self):
        super().__init__()
        self.graphed, self.eager, self.uploads = Counter(), Counter(), 0

    def intercept(self, op, args, kwargs):
        if is_composite(op) and op.overloadpacket is not aten.to:
            with self:
                return op.decompose(*args, **kwargs)
        if op is aten.lift_fresh.default:  # of torch.from_numpy
            self.uploads += 1
        elif not op.is_view and op.overloadpacket not in cuda_graph.ALLOCATIONS:
            self.eager[str(op)] += 1
        return op(*args, **kwargs)


def name_of(launch):
    first = launch.args[0]
    return (
        first.fn.__name__
        if isinstance(first, InterpretedFunction)
        else str(first if launch.func is cuda_graph._run_into else launch.func)
    )


@pytest.fixture(scope="module")
def count_step(tmp_path_factory):
    """Llama-3-8B's layers and heads. Its other widths change no count, and would take gigabytes."""
    folder = tmp_path_factory.mktemp("llama-3-8b")
    narrow = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 512, "dtype": "float16"}
    (folder / "config.json").write_text(json.dumps(FULL.models["Llama-3-8B"] | narrow))
    counted = [Launches()]

    def replay(graph):
        counted[0].graphed.update(map(name_of, graph._launches))

    with pytest.MonkeyPatch.context() as patch:
        cuda_graph.install(patch)
        patch.setattr(cuda_graph.StrictGraph, "replay", replay)
        patch.setattr(
            InterpretedFunction, "run", lambda kernel, *_, **__: counted[0].eager.update([kernel.fn.__name__])
        )
        patch.setattr(attention, "count_processors", lambda device: 132)
        patch.setattr("model_executor.runner.inputs.HostInputs", DeviceInputs)
        compilation = {
            "backend": "eager",
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": [1, 16],
        }
        with CompiledLLM(
            str(folder),
            load_format="dummy",
            skip_tokenizer_init=True,
            compilation_config=compilation,
            dtype="float16",
            max_num_seqs=16,
            max_model_len=8192,
            num_gpu_blocks_override=600,
            kernel_backend="triton",
            attention_backend="triton",
            async_scheduling=True,
            fuse_decode_matmuls=True,
        ) as llm:

            def count(batch):
                engine, params = llm._engine, SamplingParams(**SAMPLED, max_tokens=6, ignore_eos=True)
                for _ in range(batch):
                    engine.add(engine.requests.create({"prompt_token_ids": [1]}, params), lambda _: None)
                engine.step(), engine.step()
                counted[0] = launches = Launches()
                with launches:
                    engine.step()
                counted[0] = Launches()
                while engine.has_requests:
                    engine.step()
                return launches

            yield count


@pytest.mark.parametrize("batch", [1, 16])
def test_a_sampled_decode_step_of_llama_8b_stays_within_its_budget(count_step, batch):
    launches = count_step(batch)
    assert launches.graphed["linear_kernel"] == 4 * 32
    assert launches.graphed["attention_kernel"] == 32
    assert launches.graphed["draw_kernel"] == 1
    assert launches.graphed.total() + launches.eager.total() <= 240
    assert launches.uploads == 2
