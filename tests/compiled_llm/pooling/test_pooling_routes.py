import json
import subprocess

import pytest

from compiled_llm import AsyncEngineArgs
from compiled_llm.cli.main import main
from compiled_llm.config.server import ServerConfig
from compiled_llm.server.app import create_app
from compiled_llm.server.frontend import Frontend
from tests.support.pooling import TEXTS, assert_close, outputs_of, save_pooling
from tests.support.servers import REAL, ROOT, serving_here


def serve(folder):
    frontend = Frontend(AsyncEngineArgs(folder, optimization_level=0, served_model_name=["tiny"]))
    with frontend.llm, serving_here(create_app(frontend, None, ServerConfig())) as server:
        server.folder = folder
        yield server


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    yield from serve(
        save_pooling(tmp_path_factory.mktemp("bert"), modules=[("Pooling", {"pooling_mode": "mean"})])
    )


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    yield from serve(save_pooling(tmp_path_factory.mktemp("reranker"), labels=1))


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 7}])
def test_openais_client_gets_embeddings(embedder, options):
    reply = embedder.client.embeddings.create(model="tiny", input=TEXTS * 2, **options)  # base64 by default
    hidden = outputs_of(embedder.folder, TEXTS * 2)
    assert_close(
        [each.embedding for each in reply.data], [x.mean(0)[: options.get("dimensions")] for x in hidden]
    )
    assert [each.index for each in reply.data] == list(range(len(hidden)))
    assert reply.usage.prompt_tokens == sum(map(len, hidden))


def test_rerank_score_and_classify(reranker):
    documents = ["a b", "c", "d e f"]
    expected = [x.sigmoid().item() for x in outputs_of(reranker.folder, [("q", x) for x in documents], True)]
    _, scored = reranker.ask("/score", {"text_1": "q", "text_2": documents})
    assert [each["score"] for each in scored["data"]] == pytest.approx(expected, abs=1e-5)
    _, ranked = reranker.ask(
        "/v1/rerank", {"query": "q", "documents": [{"text": "a b"}, *documents[1:]], "top_n": 2}
    )
    best = sorted(range(3), key=expected.__getitem__, reverse=True)[:2]
    assert [(each["index"], each["document"]["text"]) for each in ranked["results"]] == [
        (n, documents[n]) for n in best
    ]
    _, classified = reranker.ask("/classify", {"input": "a b"})
    (logits,) = outputs_of(reranker.folder, ["a b"], True)
    assert classified["data"][0]["probs"] == pytest.approx(logits.sigmoid().tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/embeddings", {"input": "a " * 60}, "truncate_prompt_tokens"),
        ("/v1/embeddings", {"input": []}, "1 to 2048"),
        ("/v1/embeddings", {"input": {"prompt": "a", "cache_salt": "1:"}}, "must be a string"),
        ("/v1/embeddings", {"input": 3}, "must be a string"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "at least 1"),
        ("/v1/rerank", {"query": "a", "documents": [1]}, "each of documents"),
        ("/score", {"text_1": "a"}, "text_1 and text_2"),
        ("/classify", {"input": "a"}, "cannot classify"),
        ("/v1/completions", {"prompt": "a"}, "cannot generate"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "cannot generate"),
    ],
)
def test_bad_bodies_get_400(embedder, path, body, message):
    status, reply = embedder.ask(path, body)
    assert (status, message in reply["error"]["message"]) == (400, True), reply


def test_a_batch_embeds_and_reranks(embedder, tmp_path):
    bodies = {"/v1/embeddings": {"input": "a b"}, "/v1/rerank": {"query": "a", "documents": ["b", "a"]}}
    lines = [json.dumps({"custom_id": url, "url": url, "body": body}) for url, body in bodies.items()]
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    main(
        ["run-batch", "--model", embedder.folder, "-O0", "-i", str(source), "-o", str(tmp_path / "out.jsonl")]
    )
    results = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    answers = {each["custom_id"]: each["response"]["body"] for each in results}
    assert_close(
        [answers["/v1/embeddings"]["data"][0]["embedding"]], [outputs_of(embedder.folder, ["a b"])[0].mean(0)]
    )
    assert [each["index"] for each in answers["/v1/rerank"]["results"]] == [1, 0]


@pytest.mark.slow
def test_replicas_answer_a_batch(embedder, tmp_path):
    lines = [json.dumps({"custom_id": x, "url": "/v1/embeddings", "body": {"input": x}}) for x in TEXTS]
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    flags = ["-O0", "--data-parallel-size", "2", "-i", source, "-o", tmp_path / "out.jsonl"]
    subprocess.run([*REAL, "run-batch", embedder.folder, *flags], check=True, cwd=ROOT, timeout=300)
    results = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    vectors = {each["custom_id"]: each["response"]["body"]["data"][0]["embedding"] for each in results}
    assert_close([vectors[x] for x in TEXTS], [rows.mean(0) for rows in outputs_of(embedder.folder, TEXTS)])
