"""GGUF files. The gguf package decodes them for Transformers, which is the oracle."""

import collections
import random
import shutil
import struct
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from compiled_llm import SamplingParams
from compiled_llm.cli.main import main
from model_executor.checkpoint import Checkpoint, CheckpointError
from model_executor.formats.base import Matrix
from model_executor.loader.gguf_blocks import BLOCK_TYPES, decode
from tests.support import oracle
from tests.support.checkpoints import save_tiny
from tests.support.engines import runner_of, start
from tests.support.gguf_files import SIZES, encoded, save_gguf
from tests.support.marks import slow

PROMPTS = oracle.random_prompts([1, 23])
# As llama.cpp mixes them.
Q4_K_M = {"attn_v": "Q6_K", "ffn_down": "Q6_K", "ffn_down_exps": "Q6_K", "output": "Q6_K"}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "norm_topk_prob": True}


def q4_k_m(role):
    return Q4_K_M.get(role, "Q4_K")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"), num_hidden_layers=2, **SIZES)


@pytest.fixture(scope="module")
def mixed(llama, tmp_path_factory):
    return save_gguf(llama, tmp_path_factory.mktemp("mixed") / "tiny-Q4_K_M.gguf", q4_k_m)


def generate(model, **options):
    with start(model, **{"optimization_level": 0, "quantize_activations": False, **options}) as llm:
        return oracle.generate(llm, PROMPTS, 3)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_every_block_keeps_its_exact_weights(kind):
    rows = encoded(np.random.default_rng(0).normal(size=(700, 768)).astype(np.float32), kind)
    expected = torch.from_numpy(gguf.dequantize(rows, gguf.GGMLQuantizationType[kind]))
    matrix = decode(rows, kind)
    assert torch.equal(matrix.dequantized(), expected)
    assert torch.equal(matrix[3:9, 256:768].dequantized(), expected[3:9, 256:])


@pytest.mark.parametrize(
    "kinds",
    [("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "F16"), ("Q5_K", "Q3_K", "IQ4_NL", "IQ4_XS", "MXFP4", "BF16")],
    ids="-".join,
)
def test_any_mixture_of_types_gives_what_transformers_gives(llama, tmp_path, kinds):
    roles = [
        "attn_q",
        "attn_k",
        "attn_v",
        "attn_output",
        "ffn_gate",
        "ffn_up",
        "ffn_down",
        "token_embd",
        "output",
    ]
    model, plain = save_gguf(llama, tmp_path / "m.gguf", lambda role: kinds[roles.index(role) % len(kinds)])
    oracle.assert_float32_promise(plain, generate(model))


@pytest.mark.compiles
@pytest.mark.parametrize("options", [{"enforce_eager": True}, slow({})], ids=["kernels", "compiled"])
def test_a_usual_mixture_on_the_kernels(mixed, options):
    model, plain = mixed
    oracle.assert_float32_promise(plain, generate(model, optimization_level=2, **options))
    with start(model, **options) as llm:
        together = oracle.generate(llm, PROMPTS, 3)
        llm.reset_prefix_cache()
        assert torch.equal(oracle.generate(llm, PROMPTS[:1], 3)[0].logprobs, together[0].logprobs)
        assert options or not llm.compile_report().unrecorded_ops
    expected = [oracle.expected_logprobs(plain, each) for each in together]
    assert 1e-7 < oracle.mean_kl(expected, [each.logprobs for each in together]) < 5e-3


@pytest.mark.compiles
def test_experts_whose_down_has_another_type(tmp_path):
    source = save_tiny(
        tmp_path / "source", "qwen3_moe", num_hidden_layers=1, tie_word_embeddings=True, **EXPERTS, **SIZES
    )
    model, plain = save_gguf(source, tmp_path / "m.gguf", q4_k_m)
    for options in ({}, {"optimization_level": 2, "enforce_eager": True}, {"model_impl": "transformers"}):
        oracle.assert_float32_promise(plain, generate(model, **options))


def test_the_weights_take_little_more_than_the_file(mixed):
    with start(mixed[0], optimization_level=0) as llm:
        resident = sum(parameter.nbytes for parameter in runner_of(llm).model.parameters())
    assert resident < 1.05 * Path(mixed[0]).stat().st_size


def test_a_type_without_a_kernel_is_widened_and_the_log_says_so(llama, tmp_path, caplog):
    model, plain = save_gguf(llama, tmp_path / "m.gguf", lambda role: "Q2_K" if role == "attn_k" else "Q8_0")
    oracle.assert_float32_promise(plain, generate(model))
    assert "2 matrices of Q2_K" in caplog.text


def test_a_split_file_by_any_of_its_names(llama, tmp_path):
    first, plain = save_gguf(llama, tmp_path / "m-Q8_0.gguf", lambda _: "Q8_0", split_max_tensors=9)
    shutil.move(plain, plain := str(tmp_path.with_name("split-decoded")))
    second = first.replace("00001-of", "00002-of")
    for name in (first, second, f"{tmp_path}:q8_0", str(tmp_path)):
        assert len(Checkpoint(name).gguf_files) == 3
    oracle.assert_float32_promise(plain, generate(second))
    Path(second).unlink()
    with pytest.raises(CheckpointError, match="lacks m-Q8_0-00002-of-00003"):
        generate(first)


def test_a_name_must_mean_one_file(mixed, tmp_path):
    for name in ("a-Q4_K_M.gguf", "a-Q4_K_S.gguf", "mmproj-a-Q4_K_M.gguf", "blob"):
        shutil.copy(mixed[0], tmp_path / name)
    assert Checkpoint(f"{tmp_path}:Q4_K_M").gguf_files == ["a-Q4_K_M.gguf"]
    assert Checkpoint(f"{tmp_path}/blob").read_json("config.json")["hidden_size"] == 256
    for name in (str(tmp_path), f"{tmp_path}:Q8_0"):
        with pytest.raises(CheckpointError, match=f"as in {tmp_path}:Q4_K_M"):
            generate(name)
    with pytest.raises(CheckpointError, match="there is no file"):
        generate(f"{tmp_path}/b.gguf")


def test_a_repository_as_people_publish_it(mixed, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    for name in ("a-q4_k_m.gguf", "a-q4_k_m-00001-of-00002.gguf", "a-q4_k_m-00002-of-00002.gguf"):
        shutil.copy(mixed[0], tmp_path / name)
    for name in (str(tmp_path), f"{tmp_path}:Q4_K_M"):
        assert Checkpoint(name).gguf_files == ["a-q4_k_m.gguf"]
    shutil.copy(mixed[0], tmp_path / "a-q8_0.gguf")
    with pytest.raises(CheckpointError, match=f"as in {tmp_path}:q4_k_m"):
        generate(str(tmp_path))


@pytest.mark.parametrize(("stored", "read"), [(0.8782488562869419, None), (1.5, 1.5)])
def test_the_attention_factor_of_yarn(llama, tmp_path, stored, read):
    def edit(writer):
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(4.0)
        writer.add_rope_scaling_orig_ctx_len(96)
        writer.add_float32("llama.rope.scaling.yarn_attn_factor", stored)

    model, _ = save_gguf(llama, tmp_path / "m.gguf", lambda _: "F16", edit)
    assert Checkpoint(model).read_json("config.json")["rope_scaling"].get("attention_factor") == read


@pytest.mark.parametrize(
    "changes",
    [
        ({"attn_v": "Q4_0"}, {"attn_k": "Q4_0", "attn_v": "Q4_0"}),
        ({"ffn_down": "F32"}, {"attn_output": "F32"}),
    ],
    ids=["runs", "floats"],
)
def test_files_with_other_types_do_not_share_compiled_code(llama, tmp_path, changes):
    keys, usual = [], "F16" if "F32" in changes[0].values() else "Q8_0"
    for index, kinds in enumerate(changes):
        model, _ = save_gguf(
            llama, tmp_path / f"{index}.gguf", collections.defaultdict(lambda: usual, kinds).__getitem__
        )
        with start(model, optimization_level=0) as llm:
            keys.append(
                [each.cache_key for each in runner_of(llm).model.modules() if isinstance(each, Matrix)]
            )
    assert keys[0] != keys[1]


def test_a_vocabulary_that_stands_for_too_many_merges_is_refused(llama, tmp_path, monkeypatch):
    def edit(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens := ["a" * length for length in range(1, 100)])
        writer.add_token_types([gguf.TokenType.NORMAL] * len(tokens))

    monkeypatch.setattr("compiled_llm.gguf_tokenizer._MOST_MERGES", 1000)
    with pytest.raises(CheckpointError, match="over 1000 merges"):
        generate(save_gguf(llama, tmp_path / "m.gguf", lambda _: "F16", edit)[0])


def test_the_tokenizer_and_the_template_come_from_the_file(mixed):
    with start(mixed[0], optimization_level=0) as llm:
        (output,) = llm.chat([{"role": "user", "content": "ab é"}], SamplingParams(max_tokens=1))
    assert output.prompt == "<s>user\nab é</s><s>assistant\n"
    assert output.prompt_token_ids[0] == 256 and {257, 258} < set(output.prompt_token_ids)


def test_new_weights_and_sleep(llama, mixed):
    from safetensors.torch import load_file

    with start(mixed[0], optimization_level=0, quantize_activations=False) as llm:
        llm.sleep(2)
        llm.wake_up()
        oracle.assert_float32_promise(mixed[1], oracle.generate(llm, PROMPTS, 3))
        llm.update_weights(load_file(Path(llama, "model.safetensors")))
        results = oracle.generate(llm, PROMPTS, 3)
    expected = [oracle.expected_logprobs(llama, each) for each in results]
    assert oracle.mean_kl(expected, [each.logprobs for each in results]) < 0.2


def test_check_counts_the_stored_size_and_one_rotary_table(mixed, capsys):
    assert main(["check", mixed[0], "-O0", "--hf-overrides", '{"max_position_embeddings": 4096}']) == 0
    mebibytes = float(capsys.readouterr().out.split("weights")[1].split()[0])
    assert mebibytes == pytest.approx(Path(mixed[0]).stat().st_size / 2**20 + 1, abs=0.1)


def refusal(path):
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError) as caught:
            Checkpoint(str(path)).tensor_headers()
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    return str(caught.value)


@pytest.mark.parametrize("kept", [0, 3, 20, 300, 5000, 100_000, -40])
def test_a_truncated_file_is_refused(mixed, tmp_path, kept):
    (path := tmp_path / "m.gguf").write_bytes(Path(mixed[0]).read_bytes()[:kept])
    assert "download it again" in refusal(path)


@pytest.mark.parametrize(
    ("after", "skipped", "letter", "value", "message"),
    [
        (b"GGUF", 0, "I", 1, "version 1"),
        (b"GGUF", 0, "I", 3 << 24, "big-endian"),
        (b"GGUF", 4, "Q", 2**60, "claims .* tensors"),
        (b"GGUF", 12, "Q", 2**60, "claims .* keys"),
        (b"GGUF", 20, "Q", 2**63, "its header reaches"),
        (b"tokenizer.ggml.tokens", 8, "Q", 2**40, "claims .* strings"),
        (b"tokenizer.ggml.tokens", 16, "Q", 2**64 - 1, "its header reaches"),
        (b"tokenizer.ggml.token_type", 8, "Q", 2**40, "its header reaches"),
        (b"token_embd.weight", 0, "I", 2**31, "dimensions"),
        (b"token_embd.weight", 12, "Q", 2**50, "ends at"),
        (b"token_embd.weight", 20, "I", 999, "the type 999"),
        (b"token_embd.weight", 24, "Q", 0, "overlaps"),
        (b"llama.block_count", 4, "I", 2**31, "block_count"),
        (b"llama.context_length", 4, "I", 2**32 - 1, "context_length"),
        (b"llama.embedding_length", 4, "I", 2**30, "embedding_length"),
        (b"llama.attention.head_count", 4, "I", 0, "head_count"),
    ],
)
def test_an_absurd_header_is_refused_in_little_memory(
    mixed, tmp_path, after, skipped, letter, value, message
):
    content = bytearray(Path(mixed[0]).read_bytes())
    struct.pack_into(f"<{letter}", content, content.index(after) + len(after) + skipped, value)
    (path := tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(CheckpointError, match=message):
        raise CheckpointError(refusal(path))


def test_no_damage_to_a_header_gives_another_error(mixed, tmp_path):
    content, draws, refused = Path(mixed[0]).read_bytes(), random.Random(0), 0
    end = min(each.offset for each in Checkpoint(mixed[0]).gguf().tensors.values())
    places = [*range(content.index(b"tokenizer.ggml.tokens")), *range(content.index(b"blk.0"), end)]
    for trial in range(300):
        damaged = bytearray(content)
        damaged[draws.choice(places)] = draws.choice([0, 1, 9, 128, 255])
        (path := tmp_path / f"{trial}.gguf").write_bytes(damaged)
        try:
            Checkpoint(str(path)).tensor_headers()
            Checkpoint(str(path)).read_json("generation_config.json")
        except CheckpointError:
            refused += 1
        path.unlink()
    assert refused > 100


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda writer: writer.add_string("general.architecture", "rwkv7"), "architecture 'rwkv7'"),
        (lambda writer: writer.add_causal_attention(False), "is an encoder"),
        (lambda writer: writer.add_tensor("blk.0.ffn_down.0.weight", np.ones(1, np.float32)), "newer file"),
        (lambda writer: writer.add_type("adapter"), "no language model"),
        (lambda writer: writer.add_tensor("blk.0.attn_q.scale", np.ones(1, np.float32)), "attn_q.scale"),
        (lambda writer: writer.add_tokenizer_pre("unheard"), "pre-tokenizer is 'unheard'.*tokenizer="),
        (lambda writer: writer.tensors[0]["output.weight"].tensor[5, :2].fill(255), "output.weight .* NaN"),
    ],
)
def test_what_cannot_run_is_refused_by_name(llama, tmp_path, edit, message):
    with pytest.raises(CheckpointError, match=message):
        generate(save_gguf(llama, tmp_path / "m.gguf", lambda _: "Q8_0", edit)[0])


def test_options_that_name_the_format(mixed):
    oracle.assert_float32_promise(mixed[1], generate(mixed[0], quantization="gguf", load_format="gguf"))
    with pytest.raises(ValueError, match="quantized already, with gguf"):
        generate(mixed[0], quantization="int4")


@pytest.mark.slow
def test_ranks_divide_a_file(llama, tmp_path):
    model, plain = save_gguf(
        llama, tmp_path / "m.gguf", lambda role: {"attn_output": "Q5_0"}.get(role, q4_k_m(role))
    )
    params = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
    with start(model, optimization_level=0, quantize_activations=False, tensor_parallel_size=2) as llm:
        (output,) = llm.generate([{"prompt_token_ids": PROMPTS[1]}], params, use_tqdm=False)
    found = [
        entry[token].logprob for entry, token in zip(output.prompt_logprobs[1:], PROMPTS[1][1:], strict=True)
    ]
    ids = torch.tensor(PROMPTS[1])
    expected = (
        oracle.transformers_model(plain)(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
    )
    assert found == pytest.approx(expected.flatten().tolist(), abs=oracle.LOGPROB_TOLERANCE)
