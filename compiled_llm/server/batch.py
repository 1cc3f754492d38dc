"""Answers the lines of a batch file, a bounded number at a time."""

import asyncio
import json
from collections import Counter
from collections.abc import Iterable

from compilation.progress import progress
from compiled_llm.chat.conversation import Json
from compiled_llm.config.seeds import derived_seed
from compiled_llm.requests.inputs import RequestError, is_integer
from compiled_llm.server.batch_files import Line
from compiled_llm.server.batch_results import Results
from compiled_llm.server.errors import ApiError, as_api_error
from compiled_llm.server.routes import GENERATING, RUNNING
from compiled_llm.server.service import Service


async def run_batch(
    service: Service, lines: Iterable[Line], results: Results, total: int | None, seed: int
) -> Counter[str]:
    """Returns how many lines were "answered", "failed", or "skipped" as already answered."""
    counts: Counter[str] = Counter()
    pending = iter(lines)

    async def work() -> None:
        for line in pending:
            first_use = results.first_use(line)
            if results.has(line):
                counts["skipped"] += 1
            else:
                outcome = await _answer(service, line, first_use, seed)
                await results.write(line, outcome)
                counts["failed" if isinstance(outcome, ApiError) else "answered"] += 1
            bar.set_postfix(counts, refresh=False)
            bar.update()

    # Twice what a step can hold, so that the engine always has the next request at hand.
    num_workers = 2 * service.offer.max_num_seqs
    await service.start()
    with progress(None, "Running", "line", total=total) as bar:
        await asyncio.gather(*(work() for _ in range(num_workers)))
    return counts


async def _answer(service: Service, line: Line, first_use: int, seed: int) -> Json | ApiError:
    if isinstance(line.record, RequestError):
        return as_api_error(line.record)
    url, body, urls = line.record.get("url"), line.record.get("body"), RUNNING
    for key, is_valid, expected in (
        ("custom_id", isinstance(line.custom_id, str) or is_integer(line.custom_id), "a string"),
        ("custom_id", first_use == line.number, f"unique, but line {first_use} has it too"),
        ("method", line.record.get("method", "POST") == "POST", "POST"),
        ("url", url in urls, " or ".join(urls)),
        ("body", isinstance(body, dict), "a JSON object"),
    ):
        if not is_valid:
            return ApiError(400, f"{key} must be {expected}; got {line.record.get(key)!r:.80}", key)
    url, values = line.record["url"], line.record["body"]
    return await service.answer(url, _seeded(values, line.custom_id, seed) if url in GENERATING else values)


def _seeded(body: Json, custom_id: str | int, seed: int) -> Json:
    """A seed of its own makes a line's samples the same whenever, and on whichever replica, it runs."""
    prompt = body.get("prompt")
    # The prompts of one request would share its seed, and equal ones would get equal samples.
    has_several = isinstance(prompt, list) and len(prompt) > 1 and not is_integer(prompt[0])
    needs_seed = body.get("temperature") != 0 and body.get("seed") in (None, -1)
    if has_several or not needs_seed:
        return body
    return body | {"seed": derived_seed(seed, json.dumps(custom_id))}
