import asyncio
import json
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from compilation.errors import ConfigError
from compiled_llm import AsyncLLM, CompiledLLM, EngineArgs, LoRARequest, PoolingParams, RequestError
from compiled_llm.bench import scoring
from compiled_llm.cli.main import main
from model_executor.checkpoint import CheckpointError
from model_executor.formats.base import Matrix
from model_executor.formats.int16 import Int16Matrix
from model_executor.kernels.cpu import processor
from model_executor.loader.survey import survey
from model_executor.models.pooling.spec import PoolingSpec
from model_executor.models.recipe.model import ImportedPoolingModel
from model_executor.runner.pooling_head import PoolingHead
from model_executor.step import ScheduledSequence, Step
from tests.support.engines import runner_of
from tests.support.marks import slow
from tests.support.pooling import LENGTH, TEXTS, assert_close, outputs_of, save_pooling

MEAN = ("Pooling", {"pooling_mode_mean_tokens": True})


def start(folder, **options):
    return CompiledLLM(folder, **{"optimization_level": 0, "dtype": "float32"} | options)


def vectors(outputs):
    return [each.outputs.embedding for each in outputs]


def formats_of(model):
    return {type(each) for each in model.modules() if isinstance(each, Matrix)}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_pooling(tmp_path_factory.mktemp("bert"), modules=[MEAN, ("Normalize", None)])


@pytest.fixture(scope="module")
def embedder(bert):
    with start(bert, max_num_batched_tokens=LENGTH) as llm:
        yield llm


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        *((name, {}) for name in ("bert", "roberta", "modernbert", "mpnet")),
        *(slow(name, {}) for name in ("xlm-roberta", "distilbert")),
        slow("gemma3_text", {"use_bidirectional_attention": True}),
    ],
)
def test_encoders_embed_as_transformers_does(tmp_path, model_type, overrides):
    folder = save_pooling(tmp_path, model_type, modules=[MEAN], **overrides)
    expected = [rows.mean(0) for rows in outputs_of(folder, TEXTS)]
    with start(folder) as llm:
        assert llm.config.model_config.max_model_len == LENGTH
        assert_close(vectors(llm.embed(TEXTS)), expected)
        assert_close([llm.embed(text)[0].outputs.embedding for text in TEXTS], expected)


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("bert", {}),
        ("qwen3", {}),
        *(slow(name, {}) for name in ("xlm-roberta", "distilbert", "modernbert", "albert", "electra")),
        slow("modernbert", {"classifier_pooling": "mean"}),
    ],
)
def test_rerankers_score_pairs_as_transformers_does(tmp_path, model_type, overrides):
    folder = save_pooling(tmp_path, model_type, labels=1, **overrides)
    pairs = [(query, document) for query in (TEXTS[0], TEXTS[3]) for document in TEXTS if document]
    with start(folder) as llm:
        for limit in (LENGTH, 10):
            logits = outputs_of(folder, pairs, classifies=True, truncation=True, max_length=limit)
            scores = llm.score(*zip(*pairs, strict=True), truncate_prompt_tokens=limit)
            assert_close([[each.outputs.score] for each in scores], map(torch.sigmoid, logits))


def test_a_classifier_gives_probabilities_and_a_label(tmp_path):
    folder = save_pooling(tmp_path, labels=3, id2label={0: "no", 1: "maybe", 2: "yes"})
    logits = outputs_of(folder, TEXTS, classifies=True)
    with start(folder) as llm:
        outputs = [each.outputs for each in llm.classify(TEXTS)]
        assert_close([each.probs for each in outputs], [each.softmax(0) for each in logits])
        assert [each.label for each in outputs] == [("no", "maybe", "yes")[each.argmax()] for each in logits]
        assert_close([each.outputs.probs for each in llm.classify(TEXTS, use_activation=False)], logits)
        with pytest.raises(RequestError, match="one label"):
            llm.score("a", "b")


def test_modes_prompts_and_dense_layers_follow_the_files_across_chunks(tmp_path):
    modes = ["max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    folder = save_pooling(
        tmp_path,
        "qwen3",
        modules=[
            ("Pooling", {"pooling_mode": modes, "include_prompt": False}),
            ("Dense", {"in_features": 160, "out_features": 8}),
        ],
        files={
            "config_sentence_transformers.json": {"prompts": {"query": "q u e r y "}},
            "sentence_bert_config.json": {"max_seq_length": 40, "do_lower_case": True},
        },
    )
    weight, bias = torch.randn(8, 160, generator=torch.Generator().manual_seed(0)) / 40, torch.ones(8) / 4
    save_file({"linear.weight": weight, "linear.bias": bias}, tmp_path / "2_Dense/model.safetensors")
    expected = []
    for hidden in outputs_of(folder, [f"q u e r y {text}" for text in TEXTS], truncation=True, max_length=40):
        rows, ranks = hidden[6:], torch.arange(7.0, len(hidden) + 1)
        parts = [
            rows.amax(0),
            rows.mean(0),
            rows.sum(0) / len(rows) ** 0.5,
            ranks @ rows / ranks.sum(),
            rows[-1],
        ]
        expected.append(F.linear(torch.cat(parts), weight, bias).tanh())
    with start(folder, max_num_batched_tokens=4, max_num_seqs=2) as llm:
        outputs = llm.embed([text.upper() for text in TEXTS[:2]], prompt_name="query")
        assert_close(vectors(outputs), expected[:2])
        assert_close(
            vectors(llm.embed(TEXTS[3], prompt_name="query", truncate_prompt_tokens=-1)), expected[3:4]
        )
    with pytest.raises(ConfigError, match="enable_prefix_caching would give this model wrong results"):
        start(folder, enable_prefix_caching=True)


def test_a_chat_model_converts_to_an_embedder_that_reuses_prefixes(tiny_llama):
    texts = ["a long beginning that both texts have in common, " + end for end in ("one", "another")]
    with start(tiny_llama, convert="embed") as llm:
        outputs = [llm.embed(text)[0] for text in texts]
        assert llm.verify()
        with pytest.raises(RequestError, match='runner="generate"'):
            llm.generate("a")
    from transformers import AutoModel

    model = AutoModel.from_pretrained(tiny_llama, dtype=torch.float32)
    last = [model(torch.tensor([each.prompt_token_ids]))[0][0, -1].detach() for each in outputs]
    assert_close(vectors(outputs), [F.normalize(row, dim=0) for row in last])
    assert outputs[1].num_cached_tokens > 0


def test_dimensions_cosines_and_pooler_config(bert, embedder):
    hidden = outputs_of(bert, TEXTS)
    means = [rows.mean(0) for rows in hidden]
    cut = embedder.embed(TEXTS, pooling_params=PoolingParams(dimensions=5))
    assert_close(vectors(cut), [F.normalize(each[:5], dim=0) for each in means])
    cosines = [F.cosine_similarity(means[0], each, 0) for each in means]
    assert_close([each.outputs.score for each in embedder.score(TEXTS[0], TEXTS)], cosines)
    with start(bert, pooler_config={"pooling_type": "CLS", "normalize": False}, async_scheduling=True) as llm:
        assert_close(vectors(llm.embed(TEXTS)), [rows[0] for rows in hidden])
        assert pickle.loads(pickle.dumps(llm.config)) == llm.config


@pytest.mark.parametrize(
    ("options", "count"),
    [({"max_length": 9}, 9), ({"truncation": True}, LENGTH), ({"truncation": True, "max_length": 9}, 9)],
)
def test_tokenization_kwargs_truncate_as_in_transformers(embedder, options, count):
    assert len(embedder.embed("a " * LENGTH, tokenization_kwargs=options)[0].prompt_token_ids) == count


def test_a_saved_truncate_dim_cuts_the_normalized_vector(tmp_path):
    files = {"config_sentence_transformers.json": {"truncate_dim": 6}}
    folder = save_pooling(tmp_path, modules=[MEAN, ("Normalize", None)], files=files)
    cut = [F.normalize(rows.mean(0), dim=0)[:6] for rows in outputs_of(folder, TEXTS)]
    with start(folder) as llm:
        assert_close(vectors(llm.embed(TEXTS)), cut)
        assert_close(vectors(llm.embed(TEXTS, normalize=True)), [F.normalize(each, dim=0) for each in cut])


def test_preempted_and_aborted_texts_leave_the_sums_of_others_alone():
    spec = SimpleNamespace(pooling=PoolingSpec(task="embed", modes=("mean",)))
    model = mock.Mock(ImportedPoolingModel, classify=lambda pooled: pooled)
    model.spec = spec
    with mock.patch("model_executor.runner.pooling_head.Checkpoint"):
        head = PoolingHead(model, mock.Mock(max_num_seqs=2), torch.device("cpu"))

    def step(*chunks):
        """Each is a text's number, its position, whether it ends there, and its one feature."""
        items = [ScheduledSequence(number, at, [0], [], ends) for number, at, ends, _ in chunks]
        return head.run(Step(items), lambda _: torch.tensor([each[3:] for each in chunks])).result().pooled

    for number in range(4):  # The first is preempted, and the others are aborted.
        step((number, 0, False, 100.0))
    step((0, 0, False, 1.0), (4, 0, False, 10.0))
    pooled = step((0, 1, True, 3.0), (4, 1, True, 30.0))
    assert {number: vector.item() for number, vector in pooled.items()} == {0: 2, 4: 20}


def test_the_async_forms_agree(bert, embedder):
    async def ask(llm):
        return await asyncio.gather(llm.embed(TEXTS), llm.score("a", TEXTS), llm.embed([]))

    with AsyncLLM(EngineArgs(bert, optimization_level=0)) as llm:
        embedded, scored, nothing = asyncio.run(ask(llm))
    assert_close(vectors(embedded), torch.tensor(vectors(embedder.embed(TEXTS))))
    assert (len(scored), nothing) == (len(TEXTS), [])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda llm: llm.embed(["a", "a " * LENGTH]),
            "text 1: the text has 50 tokens.*truncate_prompt_tokens",
        ),
        (lambda llm: llm.embed("a", truncate_prompt_tokens=LENGTH + 1), "at most 48"),
        (lambda llm: llm.embed("a b c", truncate_prompt_tokens=2), "at least 3"),
        (
            lambda llm: llm.embed("a " * LENGTH, tokenization_kwargs={"truncation": "do_not_truncate"}),
            "50 tokens",
        ),
        (lambda llm: llm.score("a", "b", tokenization_kwargs={"truncation": "only_second"}), "longest_first"),
        (lambda llm: llm.embed("a", tokenization_kwargs={"add_special_tokens": "no"}), "must be a bool"),
        (lambda llm: llm.embed("a", tokenization_kwargs=["truncation"]), "must be a dict"),
        (lambda llm: llm.embed("a", dimensions=33), "at most 32"),
        (lambda llm: llm.embed("a", dimension=3), "dimensions"),
        (lambda llm: llm.embed("a", prompt_name="query"), "not among the model's prompts"),
        (lambda llm: llm.embed([[30]]), "outside the vocabulary"),
        (lambda llm: llm.embed([[]]), "empty"),
        (lambda llm: llm.embed([None]), "token ids"),
        (lambda llm: llm.score(["a", "b"], ["a", "b", "c"]), "2 queries for 3 documents"),
        (lambda llm: llm.classify("a"), "cannot classify"),
        (lambda llm: llm.generate("a"), "cannot generate"),
        (lambda llm: scoring.score([llm], [[4] * 8]), "cannot generate"),
    ],
)
def test_bad_requests_are_refused(embedder, call, message):
    with pytest.raises(RequestError, match=message):
        call(embedder)
    assert not embedder.engine.has_requests


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_chunked_prefill": True}, "wrong results"),
        ({"enable_prefix_caching": True}, "wrong results"),
        ({"max_num_batched_tokens": LENGTH - 1}, "at least max_model_len"),
        ({"convert": "classify"}, "no head"),
        ({"runner": "generate", "convert": "embed"}, "for pooling"),
        ({"speculative_config": {"method": "ngram"}}, "this one pools"),
    ],
)
def test_wrong_options_are_refused(bert, options, message):
    with pytest.raises(ConfigError, match=message):
        EngineArgs(bert, **options).create_engine_config()


def test_check_and_explain_take_an_encoder(bert, tmp_path, capsys):
    assert main(["check", bert]) == 0
    assert "cache    none" in capsys.readouterr().out
    assert main(["explain", bert, "-O0", "--output", str(tmp_path)]) == 0
    assert list(json.loads((tmp_path / "report.json").read_text())["profile"]) == ["prefill"]


def test_an_adapter_changes_only_its_own_texts(bert, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModel

    torch.manual_seed(0)
    options = LoraConfig(target_modules=["query", "value"], init_lora_weights=False)
    tuned = get_peft_model(AutoModel.from_pretrained(bert), options).eval()
    tuned.save_pretrained(tmp_path)
    with start(bert, enable_lora=True) as llm:
        (output,) = llm.embed(TEXTS[0], lora_request=LoRARequest("a", 1, str(tmp_path)), normalize=False)
        plain = vectors(llm.embed(TEXTS[0], normalize=False))
    assert_close(vectors([output]), tuned(torch.tensor([output.prompt_token_ids]))[0].mean(1).detach())
    assert_close(plain, [outputs_of(bert, TEXTS[:1])[0].mean(0)])


def test_an_unknown_module_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="LSTM"):
        start(save_pooling(tmp_path, modules=[MEAN, ("LSTM", None)]))


def test_weights_can_be_updated_and_survive_sleep(bert):
    with start(bert) as llm:
        before = vectors(llm.embed(TEXTS))
        name = "encoder.layer.0.output.dense.weight"
        llm.update_weights({name: -load_file(Path(bert, "model.safetensors"))[name]})
        assert vectors(llm.embed(TEXTS)) != before
        llm.reload_weights()
        llm.sleep(2)
        llm.wake_up()
        assert vectors(llm.embed(TEXTS)) == before


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("model_type", "options"), [("bert", {}), slow("modernbert", {"quantization": "int8"})]
)
def test_a_compiled_reranker_is_fused_graphed_and_verified(tmp_path, model_type, options):
    folder = save_pooling(tmp_path, model_type, labels=1)
    pairs = [("a b", text) for text in TEXTS if 0 < len(text) < 40]
    with start(folder, optimization_level=2, cudagraph_capture_sizes=[4, 32], **options) as llm:
        scores = [each.outputs.score for each in llm.score(*zip(*pairs, strict=True), use_activation=False)]
        expected = torch.cat(outputs_of(folder, pairs, classifies=True))
        torch.testing.assert_close(torch.tensor(scores), expected, atol=0.1 if options else 1e-4, rtol=0)
        report = llm.compile_report()
        assert report.pass_matches["fuse_residual_matmul"] == 4
        assert any(bucket.replays for bucket in report.buckets)
        assert llm.verify()


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [("bert", {}), slow("modernbert", {}), slow("gemma3_text", {"use_bidirectional_attention": True})],
)
def test_an_embedder_multiplies_in_int16_by_default(tmp_path, monkeypatch, model_type, overrides):
    monkeypatch.setattr(processor, "gains_from_int16", lambda: True)
    folder = save_pooling(tmp_path, model_type, modules=[MEAN, ("Normalize", None)], **overrides)
    expected = torch.stack([F.normalize(rows.mean(0), dim=0) for rows in outputs_of(folder, TEXTS)])
    with CompiledLLM(folder, compilation_config={"cudagraph_capture_sizes": [4, 32]}) as llm:
        assert formats_of(runner_of(llm).model) == {Int16Matrix}
        batched = vectors(llm.embed(TEXTS))
        torch.testing.assert_close(torch.tensor(batched), expected, atol=3e-4, rtol=0)
        assert llm.compile_report().pass_matches["fuse_residual_matmul"] or model_type == "gemma3_text"
        assert llm.verify()
        llm.sleep(2)
        llm.wake_up()
        assert [llm.embed(text)[0].outputs.embedding for text in TEXTS] == batched


@pytest.mark.parametrize(
    ("labels", "options", "is_used"),
    [
        (0, {}, True),
        (1, {}, False),
        (0, {"dtype": "float32"}, False),
        (0, {"weight_dtype": "float32"}, False),
        (0, {"quantize_activations": False}, False),
        (0, {"optimization_level": 0}, False),
    ],
)
def test_int16_is_only_for_embedders_that_do_not_ask_for_more(
    tmp_path, monkeypatch, labels, options, is_used
):
    monkeypatch.setattr(processor, "gains_from_int16", lambda: True)
    config = EngineArgs(save_pooling(tmp_path, labels=labels), **options).create_engine_config()
    assert survey(config.runner_config()).context.multiplies_in_int16 == is_used


@pytest.mark.parametrize("has_tiles", [False, True])
def test_a_bf16_embedder_leaves_int16_only_for_amx(tmp_path, monkeypatch, has_tiles):
    monkeypatch.setattr(processor, "gains_from_int16", lambda: True)
    monkeypatch.setattr(processor, "has_bfloat_dots", lambda: True)
    monkeypatch.setattr(processor, "has_bfloat_tiles", lambda: has_tiles)
    weights = f"{(folder := save_pooling(tmp_path))}/model.safetensors"
    save_file({name: x.bfloat16() for name, x in load_file(weights).items()}, weights)
    context = survey(EngineArgs(folder).create_engine_config().runner_config()).context
    assert context.weight_dtype == torch.bfloat16 and context.multiplies_in_int16 != has_tiles


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_by_default_a_published_embedder_is_within_2e_4_of_float32(pytestconfig, name):
    texts = [each[:500] for each in (pytestconfig.rootpath / "README.md").read_text().split("\n\n")]
    with start(name) as exact, CompiledLLM(name) as llm:
        found, expected = (vectors(each.embed(texts, truncate_prompt_tokens=-1)) for each in (llm, exact))
    torch.testing.assert_close(torch.tensor(found), torch.tensor(expected), atol=2e-4, rtol=0)


@pytest.mark.slow
def test_the_published_embedder_and_reranker_give_the_values_of_sentence_transformers():
    with start("sentence-transformers/all-MiniLM-L6-v2") as llm:
        (output,) = llm.embed("What is the capital of France?")
    assert output.outputs.embedding[:4] == pytest.approx([0.082048, 0.036055, -0.003893, -0.004881], abs=1e-5)
    with start("cross-encoder/ms-marco-MiniLM-L6-v2") as llm:
        (output,) = llm.score(*["What is the capital of France?"] * 2)
    assert output.outputs.score == pytest.approx(5.82444, abs=1e-4)


@pytest.mark.slow
def test_the_example_answers_from_the_right_file(pytestconfig, tmp_path):
    (tmp_path / "pets.md").write_text("\n\n".join(f"The name of Ada's cat is Biscuit{end}" for end in ".!;"))
    (tmp_path / "stocks.txt").write_text("Stocks fell on Monday.")
    command = [sys.executable, pytestconfig.rootpath / "examples/ask_folder.py", tmp_path, "-O0"]
    command[3:3] = ["What is the name of Ada's cat?", "--chat", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    printed = subprocess.check_output(command, text=True)
    assert "Biscuit" in printed and f"Sources: {tmp_path / 'pets.md'}\n" in printed
