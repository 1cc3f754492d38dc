"""Each planted fault is found, named and turned off."""

import shlex

import pytest
import torch

from compilation.passes.fusions import FuseSiluMul
from compilation.splitting import op_name
from compiled_llm.cli.main import main
from compiled_llm.verify import bisection
from model_executor.models.base import CausalLM
from tests.support import planted_faults as faults
from tests.support.adapters import LORA
from tests.support.engines import SMALL, runner_of, start
from tests.support.marks import slow

pytestmark = pytest.mark.compiles

HARMLESS, WRONG = (f"{faults.__name__}:{name}" for name in ("Harmless", "WrongEpsilon"))
# Uncompiled, so that the runners of a bisection start at once.
EAGER = {"mode": 0}


def verified(model, compilation=None, **options):
    with start(model, compilation, **options) as llm:
        return llm.verify()


def blamed(report):
    assert not report and not report.culprit.others
    return report.culprit.stage, report.culprit.name, report.culprit.flag


def larger_epsilon(arguments):
    return [*arguments[:-1], 0.01]


@pytest.mark.parametrize("backend", ["eager", slow("inductor")])
def test_a_users_wrong_pass(tiny_llama, backend):
    with start(tiny_llama, {"backend": backend, "custom_passes": [WRONG, HARMLESS]}) as llm:
        report, calls = llm.verify(), runner_of(llm).program.calls
    assert blamed(report) == ("pass", "WrongEpsilon", f"-cc.custom_passes={HARMLESS}")
    assert (report.divergence.layer, report.divergence.pieces) == (2, [calls[4].piece])


@pytest.mark.slow
def test_a_wrong_built_in_pass(tiny_llama, monkeypatch):
    fuse = FuseSiluMul.apply

    def to_gelu(self, module, context):
        matches = fuse(self, module, context)
        for node in module.graph.nodes:
            if op_name(node) == "compiled_llm::fused_linear" and "silu" in node.args:
                node.update_arg(node.args.index("silu"), "gelu_tanh")
        return matches

    monkeypatch.setattr(FuseSiluMul, "apply", to_gelu)
    # A budget that no other test has keeps the wrong code from them, as the cache cannot see a patch.
    report = verified(tiny_llama, {"backend": "eager"}, max_num_batched_tokens=47)
    assert blamed(report) == ("pass", "fuse_silu_mul", "-cc.pass_config.fuse_silu_mul=false")


@pytest.mark.parametrize(
    ("compilation", "kernel", "layer"),
    [
        (EAGER, "rms_norm", 0),
        slow({"pass_config": {"fuse_residual_matmul": False}}, "add_rms_norm", 1),
        slow({"mode": 1, "backend": "eager"}, "rms_norm", 0),
    ],
)
def test_a_wrong_kernel(tiny_llama, monkeypatch, compilation, kernel, layer):
    faults.break_kernel(monkeypatch, kernel, larger_epsilon)
    report = verified(tiny_llama, compilation)
    assert blamed(report) == ("kernel", f"{kernel}.cpu", "--kernel-backend=reference")
    assert report.divergence.layer == layer


@pytest.mark.slow
def test_a_wrong_norm_inside_a_matmul(tiny_llama, monkeypatch):
    faults.break_kernel(monkeypatch, "bfloat_linear", larger_epsilon)
    report = verified(tiny_llama, {"cudagraph_mode": "NONE"})
    assert (report.culprit.stage, report.culprit.name) == ("kernel", "fused_linear.cpu")
    assert not report.culprit.others and report.divergence.layer == 0


@pytest.mark.slow
def test_a_matmul_that_gives_rows_the_wrong_adapter(tiny_llama, monkeypatch):
    faults.break_kernel(monkeypatch, "adapted_linear", lambda given: [given[0], given[1].roll(1), *given[2:]])
    report = verified(tiny_llama, {"cudagraph_mode": "NONE"}, **LORA)
    assert blamed(report) == ("kernel", "fused_linear.cpu", "--kernel-backend=reference")


def test_a_kernel_that_skips_a_sampled_row(tiny_llama, monkeypatch):
    def shift_flags(given):
        return [x.roll(1) if getattr(x, "dtype", None) is torch.bool else x for x in given]

    faults.break_kernel(monkeypatch, "bfloat_linear", shift_flags)
    with start(tiny_llama, {"cudagraph_mode": "NONE"}) as llm:
        report = llm.verify(bisect=False)
    assert {step.passed for step in report.steps if step.kind == "prefill"} == {False}


@pytest.mark.parametrize("dtype", ["float32", "auto", "bfloat16"])
def test_wrong_attention(tiny_llama, monkeypatch, dtype):
    faults.break_kernel(monkeypatch, "paged_attention", lambda given: [*given[:-2], 1.1 * given[-2], 0.0])
    report = verified(tiny_llama, EAGER, dtype=dtype)
    assert blamed(report) == ("kernel", "paged_attention.cpu", "--attention-backend=reference")
    assert str(report.divergence) == "the attention of layer 0"


def test_a_kernel_that_is_wrong_at_one_size_is_not_taken_for_its_graph(tiny_llama, monkeypatch):
    faults.break_kernel(monkeypatch, "rms_norm", lambda x: larger_epsilon(x) if len(x[0]) == 4 else x)
    report = verified(tiny_llama, EAGER)
    assert {step.tokens for step in report.failures} == {3, 4}
    assert blamed(report)[:2] == ("kernel", "rms_norm.cpu")


def test_a_missing_cache_write(tiny_llama, monkeypatch):
    faults.break_kernel(monkeypatch, "write_kv_cache", lambda given: [*given[:-2], given[-2] - 1, given[-1]])
    report = verified(tiny_llama, EAGER | {"cudagraph_mode": "NONE"})  # so the last token is never padding
    assert report.failures == report.steps
    assert blamed(report)[:2] == ("kernel", "write_kv_cache.cpu")


@pytest.mark.parametrize(
    ("bucket", "failures"),
    [
        (("full_decode", 4), {("decode", 3), ("decode", 4)}),
        (("piecewise", 8), {("prefill", 5), ("mixed", 5), ("prefill", 8), ("mixed", 8)}),
    ],
)
def test_a_fault_in_one_bucket(tiny_llama, monkeypatch, bucket, failures):
    faults.break_bucket(monkeypatch, bucket)
    report = verified(tiny_llama)
    assert {(step.kind, step.tokens) for step in report.failures} == failures
    assert blamed(report) == ("graph replay", "of {} {}".format(*bucket), "-cc.cudagraph_mode=NONE")
    assert str(report.divergence) == "piece_0, between the embedding and layer 0's attention"


@pytest.mark.slow
def test_wrong_code_from_inductor(tiny_llama):
    hooks = {"post_grad_custom_post_pass": f"{faults.__name__}:drop_rsqrt"}
    report = verified(tiny_llama, {"inductor_passes": hooks, "pass_config": {"fuse_rms_norm": False}})
    assert blamed(report) == ("compiler", "inductor", "-cc.backend=eager -cc.custom_ops=none")
    assert report.divergence.pieces == [0]


def test_two_faults_are_both_named_with_one_flag_that_cures_them(tiny_llama, monkeypatch):
    faults.break_kernel(monkeypatch, "rms_norm", larger_epsilon)
    faults.break_bucket(monkeypatch, ("full_decode", 4))
    report = verified(tiny_llama, EAGER)
    assert "Culprit: kernel rms_norm.cpu, and graph replay of full_decode 4\n" in str(report)
    assert report.culprit.flag == "--kernel-backend=reference -cc.cudagraph_mode=NONE"


def test_nothing_is_blamed_whose_removal_does_not_cure(tiny_llama, monkeypatch):
    logits = CausalLM.logits
    monkeypatch.setattr(CausalLM, "logits", lambda self, x: logits(self, x) * (1 + 1 / len(x)))
    report = verified(tiny_llama, EAGER)
    assert not report and report.culprit is None
    assert "fail even with nothing compiled" in str(report)


def test_the_table_survives_a_runner_that_cannot_start(tiny_llama, monkeypatch):
    def no_memory(*_):
        raise ValueError("out of memory")

    faults.break_bucket(monkeypatch, ("full_decode", 4))
    monkeypatch.setattr(bisection, "trial", no_memory)
    report = verified(tiny_llama, EAGER)
    assert len(report.failures) == 2 and "stopped: out of memory" in str(report)


@pytest.mark.parametrize("fault", ["-cc.mode=0", slow(f"-cc.backend=eager -cc.custom_passes={WRONG}")])
def test_the_command_exits_1_and_then_0_with_the_flag_that_it_printed(tiny_llama, monkeypatch, capsys, fault):
    faults.break_bucket(monkeypatch, ("full_decode", 4) if "mode" in fault else None)
    command = ["verify", tiny_llama, *(f"--{name}={value}" for name, value in SMALL.items()), *fault.split()]
    assert main([*command, "--no-bisect"]) == 1
    assert "Culprit" not in capsys.readouterr().out
    assert main(command) == 1
    flag = capsys.readouterr().out.partition("Turn it off: ")[2].splitlines()[0]
    assert main([*command, *shlex.split(flag)]) == 0
    assert "PASSED" in capsys.readouterr().out
    assert main([*command, "--no-such-flag"]) == 2
