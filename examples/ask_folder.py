"""Answers questions from the text files of a folder.

An embedder finds the passages that may help, a reranker picks the best of them, and a chat model answers.

    python examples/ask_folder.py docs "Which route returns embeddings?"
"""

import argparse
import textwrap
from pathlib import Path

import numpy as np

from compiled_llm import CompiledLLM, SamplingParams

PASSAGE_CHARACTERS, CANDIDATES, SOURCES = 600, 20, 3


def read_passages(folder: Path) -> list[tuple[Path, str]]:
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".md", ".txt") and path.is_file())
    return [
        (path, passage)
        for path in files
        for paragraph in path.read_text("utf-8-sig", errors="replace").split("\n\n")
        for passage in textwrap.wrap(paragraph, PASSAGE_CHARACTERS)
    ]


def embed(embedder: CompiledLLM, texts: list[str]) -> np.ndarray:
    return np.array([each.outputs.embedding for each in embedder.embed(texts, truncate_prompt_tokens=-1)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("questions", nargs="+")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--chat", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("-O", type=int, default=2, dest="level", help="The optimization level.")
    args = parser.parse_args()
    if not (passages := read_passages(args.folder)):
        parser.error(f"{args.folder} has no .md or .txt file with text in it")

    embedder, reranker, chat = (
        CompiledLLM(name, optimization_level=args.level) for name in (args.embedder, args.reranker, args.chat)
    )
    vectors = embed(embedder, [text for _, text in passages])
    for question, vector in zip(args.questions, embed(embedder, args.questions), strict=True):
        near = [passages[index] for index in np.argsort(-(vectors @ vector))[:CANDIDATES]]
        scores = reranker.score(question, [text for _, text in near], truncate_prompt_tokens=-1)
        best = [near[index] for index in np.argsort([-each.outputs.score for each in scores])[:SOURCES]]
        notes = "\n\n".join(text for _, text in best)
        message = {"role": "user", "content": f"{notes}\n\nAnswer from the text above: {question}"}
        (reply,) = chat.chat([message], SamplingParams(temperature=0, max_tokens=128))
        sources = ", ".join(dict.fromkeys(str(path) for path, _ in best))
        print(f"{question}\n{reply.outputs[0].text}\nSources: {sources}\n")


if __name__ == "__main__":
    main()
