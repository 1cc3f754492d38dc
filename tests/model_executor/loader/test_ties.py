"""A config that ties the head to the embedding means what it means to Transformers."""

import pytest
from safetensors.torch import load_file

from tests.support import ranks
from tests.support.checkpoints import edited_copy
from tests.support.marks import slow
from tests.support.oracle import assert_float32_promise, generate, random_prompts
from tests.support.variants import start

PROMPTS = random_prompts([7])
NAMES = {
    "llama_linear": ("model.embed_tokens.weight", "lm_head.weight"),
    "gpt2": ("transformer.wte.weight", "lm_head.weight"),
    "gemma3_multimodal": ("language_model.model.embed_tokens.weight", "language_model.lm_head.weight"),
}


@pytest.fixture
def stored_as(checkpoint, tmp_path):
    def stored_as(variant, form):
        embedding, head = NAMES[variant]

        def edit(tensors):
            tensors[head] = tensors.pop(embedding) if form == "head alone" else tensors[embedding].clone()
            if form == "differing":
                tensors[head][-1] *= -3
            return tensors

        return edited_copy(checkpoint(variant), tmp_path / form, tensors=edit)

    return stored_as


@pytest.mark.parametrize("variant", ["gpt2", slow("gemma3_multimodal")])
@pytest.mark.parametrize("form", ["differing", "equal", "head alone"])
def test_a_stored_head_is_used_and_kept_apart_only_if_it_differs(stored_as, variant, form):
    model = stored_as(variant, form)
    with start(model) as llm:
        llm.sleep(2)
        llm.wake_up()
        assert_float32_promise(model, generate(llm, PROMPTS, 2))
        assert llm._engine.runner.model.spec.tie_embeddings == (form != "differing")


def test_a_tied_engine_reloads_one_table_under_either_name_but_not_two(stored_as, checkpoint):
    original = checkpoint("llama_linear")
    with start(original, load_format="dummy") as llm:
        llm.reload_weights(stored_as("llama_linear", "head alone"))
        with pytest.raises(ValueError, match="this engine ties them"):
            llm.reload_weights(stored_as("llama_linear", "differing"))
        assert_float32_promise(original, generate(llm, PROMPTS, 2))


def test_tables_that_were_stored_apart_are_updated_apart_or_reloaded_from_one(stored_as, checkpoint):
    original, differing = checkpoint("llama_linear"), stored_as("llama_linear", "differing")
    with start(differing) as llm:
        llm.reload_weights(original)
        assert_float32_promise(original, generate(llm, PROMPTS, 2))
        llm.update_weights({"lm_head.weight": load_file(f"{differing}/model.safetensors")["lm_head.weight"]})
        assert_float32_promise(differing, generate(llm, PROMPTS, 2))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["differing", "head alone"])
def test_two_ranks_read_a_stored_head_as_one_does(stored_as, form):
    model = stored_as("llama_linear", form)
    with ranks.start(model) as llm:
        ranks.assert_same(ranks.answers(llm), ranks.one_rank_answers(model))


def test_an_untied_model_with_no_head_is_refused(checkpoint):
    with pytest.raises(ValueError, match=r"lack the tensor lm_head\.weight"):
        start(checkpoint("llama_linear"), hf_overrides={"tie_word_embeddings": False})
