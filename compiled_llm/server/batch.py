"""Answers the lines of a batch file, a bounded number at a time."""

import asyncio
import sys
from collections import Counter
from collections.abc import Iterable

from tqdm import tqdm

from compiled_llm.engine.step_thread import EngineDeadError
from compiled_llm.inputs import RequestError, is_integer
from compiled_llm.server.batch_files import Line, Results
from compiled_llm.server.errors import ApiError, as_api_error
from compiled_llm.server.frontend import Frontend
from compiled_llm.server.protocol import Json
from compiled_llm.server.replies import Reply


async def run_batch(
    frontend: Frontend, lines: Iterable[Line], results: Results, total: int | None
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
                outcome = await _answer(frontend, line, first_use)
                results.write(line, outcome)
                counts["failed" if isinstance(outcome, ApiError) else "answered"] += 1
            bar.set_postfix(counts, refresh=False)
            bar.update()

    # Twice what a step can hold, so that the engine always has the next request at hand.
    num_workers = 2 * (frontend.llm.config.scheduler_config.max_num_seqs or 1)
    with tqdm(desc="Running", total=total, unit="line", file=sys.stderr) as bar:
        await asyncio.gather(*(work() for _ in range(num_workers)))
    return counts


async def _answer(frontend: Frontend, line: Line, first_use: int) -> Json | ApiError:
    try:
        return await frontend.answer(await asyncio.to_thread(_prepare, frontend, line, first_use))
    except EngineDeadError:
        raise  # The line is not at fault, and stays unanswered for --resume.
    except Exception as error:
        return as_api_error(error)


def _prepare(frontend: Frontend, line: Line, first_use: int) -> Reply:
    if isinstance(line.record, RequestError):
        raise line.record
    url, body = line.record.get("url"), line.record.get("body")
    for key, is_valid, expected in (
        ("custom_id", isinstance(line.custom_id, str) or is_integer(line.custom_id), "a string"),
        ("custom_id", first_use == line.number, f"unique, but line {first_use} has it too"),
        ("method", line.record.get("method", "POST") == "POST", "POST"),
        ("url", isinstance(url, str) and url in frontend.generators, " or ".join(frontend.generators)),
        ("body", isinstance(body, dict), "a JSON object"),
    ):
        if not is_valid:
            raise RequestError(f"{key} must be {expected}; got {line.record.get(key)!r:.80}", key)
    reply = frontend.generators[line.record["url"]](line.record["body"])
    if reply.streams:
        raise RequestError("stream must be false in a batch", "stream")
    return reply
