"""An engine as a stage of a Ray Data pipeline."""

import asyncio
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from compiled_llm.api.async_llm import AsyncLLM
from compiled_llm.chat.templates import load_template, render_conversation
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.logs import configure_logging
from compiled_llm.config.seeds import SEED_LIMIT, ensure_seed, replace_seed
from compiled_llm.ray_cluster import actors_like_this_on_node, in_actor, take_number
from compiled_llm.requests.inputs import Prompt, RequestError, TokensPrompt
from compiled_llm.requests.sampling_params import RequestOutputKind, SamplingParams
from kv.host_share import share_host

_INPUTS = ("prompt", "messages", "prompt_token_ids")
# What a refused row gets. No value is None, since a column of them alone would have another type.
_NO_OUTPUT = {
    "generated_text": "",
    "num_input_tokens": 0,
    "num_generated_tokens": 0,
    "finish_reason": "error",
    "error": "",
}


class GenerationStage:
    """For `Dataset.map_batches`. Each actor holds one engine, and `options` are those of `EngineArgs`.

    A row has a `prompt`, `messages` or `prompt_token_ids`, and may have `sampling_params` of its own.
    """

    def __init__(
        self,
        model: str,
        sampling_params: SamplingParams | Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        args = EngineArgs(model, **options)
        if args.explicit_settings()["data_parallel_size"] > 1:
            raise RequestError("a stage's replicas are its actors; set their number in map_batches")
        configure_logging()
        replace_seed(args, _own_seed(ensure_seed(args)))
        self._chat_options = {"chat_template": load_template(chat_template), "add_generation_prompt": True}
        self._chat_options.update(chat_template_kwargs or {})
        share_host(actors_like_this_on_node())
        self._llm = AsyncLLM(args)
        if isinstance(sampling_params, SamplingParams):
            self._params = sampling_params
        else:
            self._params = _changed(self._llm.get_default_sampling_params(), sampling_params or {})

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The batch with the columns of the output added. A bad row gets an `error`, and the rest run."""
        if not isinstance(batch, Mapping):
            raise RequestError(f'the stage needs batch_format="numpy"; got a {type(batch).__name__}')
        if not any(name in batch for name in _INPUTS):
            raise RequestError(f"the dataset needs one of the columns {_INPUTS}; it has {tuple(batch)}")
        names = [name for name in (*_INPUTS, "sampling_params") if name in batch]
        columns = (batch[name] for name in names)
        rows = [_plain(dict(zip(names, values, strict=True))) for values in zip(*columns, strict=True)]
        outputs = asyncio.run(self._answer_all(rows))
        return {**batch, **{name: [output[name] for output in outputs] for name in _NO_OUTPUT}}

    def close(self) -> None:
        self._llm.shutdown()

    async def _answer_all(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return await asyncio.gather(*map(self._answer, rows))

    async def _answer(self, row: dict[str, Any]) -> dict[str, Any]:
        try:
            params = _changed(self._params, row.get("sampling_params", {}))
            (output,) = [each async for each in self._llm.generate(self._prompt(row), params)]
        except ValueError as error:
            return _NO_OUTPUT | {"error": str(error)}
        (completion,) = output.outputs
        return {
            "generated_text": completion.text,
            "num_input_tokens": len(output.prompt_token_ids),
            "num_generated_tokens": len(completion.token_ids),
            "finish_reason": completion.finish_reason,
            "error": str(completion.stop_reason) if completion.finish_reason == "error" else "",
        }

    def _prompt(self, row: dict[str, Any]) -> Prompt:
        given = [name for name in _INPUTS if name in row]
        if len(given) != 1:
            raise RequestError(f"a row needs one of {', '.join(_INPUTS)}; this has {len(given)}")
        if "messages" in row:
            return render_conversation(self._llm.requests, row["messages"], **self._chat_options)
        return row["prompt"] if "prompt" in row else TokensPrompt(prompt_token_ids=row["prompt_token_ids"])


def _own_seed(seed: int) -> int:
    """The actors of one run count up from the seed, or they would give a repeated prompt the same samples."""
    if not in_actor():
        return seed
    from ray.data import DataContext

    run = DataContext.get_current().dataset_logger_id
    return (seed + take_number(f"{run}/{seed}")) % SEED_LIMIT


def _changed(params: SamplingParams, changes: Any) -> SamplingParams:
    if not isinstance(changes, Mapping):
        raise RequestError(f"sampling_params must be a dict; got {changes!r:.80}")
    # Arrow gives an integer as a float if another row leaves it out.
    changes = {name: int(v) if isinstance(v, float) and v.is_integer() else v for name, v in changes.items()}
    params = dataclasses.replace(params, **{**changes, "output_kind": RequestOutputKind.FINAL_ONLY})
    if params.n != 1:
        raise RequestError("n must be 1, as a row has one output; repeat the row instead")
    return params


def _plain(value: Any) -> Any:
    """Arrow gives lists as arrays, and gives each dict of a column the keys of all, with None if unset."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, np.ndarray | list):
        return [_plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value
