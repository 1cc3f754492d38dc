"""Makes requests from a user's input. The runner trusts every id and length, so all are checked here."""

import dataclasses
import hashlib
import itertools
import random
from collections.abc import Callable, Collection, Mapping
from functools import cache, cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from compilation.errors import suggest
from compiled_llm.config.engine import EngineConfig
from compiled_llm.engine.adapters import HeldAdapter
from compiled_llm.engine.completion import Completion
from compiled_llm.engine.image_spans import ImageSpans
from compiled_llm.engine.reading import Reading
from compiled_llm.engine.request import Request
from compiled_llm.engine.sequence import Sequence, TokenRules
from compiled_llm.requests.inputs import ContextLengthError, Prompt, RequestError, as_token_ids, is_integer
from compiled_llm.requests.sampling_params import SamplingParams
from compiled_llm.requests.structured_outputs import Framed, StructuredOutputsParams, framed
from compiled_llm.requests.thoughts import TAGS_OF_PARSER, Stage
from compiled_llm.tokenizer import Tokenizer
from kv.prefix_cache import BlockKey, BlockKeys
from kv.specs import PoolSize
from model_executor.models.pooling.spec import PoolingSpec
from model_executor.models.vision.spec import PATCHES_AT_ONCE
from model_executor.step import PlacedTile, SamplingSpec

if TYPE_CHECKING:
    from compiled_llm.engine.grammar import CheckedGrammar, GrammarCompiler
    from compiled_llm.images.reader import ImageReader

_PROMPT_KEYS = (
    "prompt",
    "prompt_token_ids",
    "cache_salt",
    "begins_reply",
    "multi_modal_data",
    "mm_processor_kwargs",
)
# How many word lists, and lists of ids, are kept for later requests to share.
_MAX_SHARED = 32
_AS_IT_IS, _NO_PARAMS = Reading(), SamplingParams()
# Enough tokens to hold a tag and the blank lines around it.
_ENDING = 32


class PreparedParams(NamedTuple):
    """Sampling parameters as far as they do not depend on the prompt. Nothing changes them."""

    params: SamplingParams
    rules: TokenRules
    num_prompt_logprobs: int | None
    # Where the prompt leaves the model's thoughts decides the grammar.
    grammar_at: "Callable[[Stage], CheckedGrammar] | None"


class RequestFactory:
    """Touches nothing of the running engine, so a refusal leaves nothing to undo."""

    def __init__(
        self,
        config: EngineConfig,
        tokenizer: Tokenizer | None,
        eos_token_ids: Collection[int],
        vocab_size: int,
        cache_tokens: int,
        pooling: PoolingSpec | None = None,
        images: "ImageReader | str" = "it reads only text",
        pools: Collection[PoolSize] = (),
    ) -> None:
        """In place of a reader, `images` may say why the model takes none."""
        assert config.model_config.max_model_len is not None
        self._config = config
        self._max_model_len = config.model_config.max_model_len
        self._tokenizer = tokenizer
        # An id that the model cannot produce ends nothing, and must not be banned by index.
        self._eos_token_ids = frozenset(token_id for token_id in eos_token_ids if 0 <= token_id < vocab_size)
        self._vocab_size = vocab_size
        self._cache_tokens = cache_tokens
        self.pooling, self.longest_text = pooling, min(self._max_model_len, cache_tokens)
        self._images, self._pools = images, pools
        self._request_ids = itertools.count()
        self._sequence_ids = itertools.count()
        self._seeds = random.Random(config.model_config.seed)
        structured = config.structured_outputs_config
        self._thought_tags = TAGS_OF_PARSER.get((structured and structured.reasoning_parser) or "none")
        self._bad_word_ids = lru_cache(_MAX_SHARED)(self._encode_bad_words)

    def create(
        self,
        prompt: Prompt,
        params: SamplingParams | PreparedParams,
        priority: int = 0,
        prompt_index: int = 0,
        adapter: HeldAdapter | None = None,
        reading: Reading = _AS_IT_IS,
    ) -> Request:
        prepared = params if isinstance(params, PreparedParams) else self.prepare(params)
        params, rules, num_prompt_logprobs, grammar_at = prepared
        self._check_priority(priority)
        text, token_ids, tiles = self._read_prompt(prompt)
        extras: Mapping[str, Any] = prompt if isinstance(prompt, Mapping) else {}
        salt = self._salt(extras.get("cache_salt"), adapter)
        rules = dataclasses.replace(rules, max_tokens=self._output_limit(params.max_tokens, len(token_ids)))
        images = self._image_spans(tiles, len(token_ids) + rules.max_tokens - 1, adapter) if tiles else None
        grammar = None if grammar_at is None else grammar_at(self._stage_after(token_ids))
        seed = params.seed
        if seed is None and grammar is not None:
            # Which steps a sequence joins depends on when its masks arrive, and its draws must not.
            seed = self._seeds.getrandbits(63)

        request_id = str(next(self._request_ids))
        if salt is None and params.n > 1:  # The outputs of one request share its prompt all the same.
            salt = request_id.encode()
        sequences = [
            Sequence(next(self._sequence_ids), token_ids[:], _seeded(rules, seed, index), int(priority), salt)
            for index in range(params.n)
        ]
        for sequence in sequences:
            sequence.adapter = None if adapter is None else adapter.adapter
            sequence.images = images
            sequence.grammar = None if grammar is None else grammar.start()
        sequences[0].num_prompt_logprobs = num_prompt_logprobs
        sequences[0].followers = sequences[1:]
        tokenizer = self._tokenizer if params.detokenize else None
        context = [] if extras.get("begins_reply") else token_ids
        completions = [
            Completion(index, each, params, tokenizer, context, reading)
            for index, each in enumerate(sequences)
        ]
        return Request(request_id, prompt_index, text, token_ids, completions, tokenizer, adapter)

    def prompt_only(self, request: Request) -> Request | None:
        """One that just computes the request's prompt, or None if that would leave no block of use."""
        first = request.completions[0].sequence
        if first.max_cached_tokens < (self._config.cache_config.block_size or 0):
            return None
        sequence = Sequence(
            next(self._sequence_ids), first.token_ids[:], TokenRules(1), first.priority, first.salt
        )
        sequence.adapter, sequence.images = first.adapter, first.images
        completions = [Completion(0, sequence, _NO_PARAMS, None, [], _AS_IT_IS)]
        return dataclasses.replace(
            request, request_id=str(next(self._request_ids)), completions=completions, tokenizer=None
        )

    def prompt_blocks(self, request: Request) -> list[BlockKey]:
        """The keys under which the prompt's full blocks are cached."""
        first, size = request.completions[0].sequence, self._config.cache_config.block_size
        assert size is not None
        keys = BlockKeys(first.salt or b"", size, first.images.contents if first.images else ())
        keys.cover(first.token_ids, first.num_prompt_tokens // size if first.salt else 0)
        return keys

    def create_pooled(
        self,
        token_ids: list[int],
        numbers: list[int],
        first_pooled: int,
        priority: int,
        prompt_index: int,
        adapter: HeldAdapter | None,
        cache_salt: str | None,
    ) -> Request:
        """For a text that `Pooler` has checked. `numbers` are its tokens as the model takes them."""
        self._check_priority(priority)
        rules = TokenRules(1, SamplingSpec(first_pooled=first_pooled))
        sequence = Sequence(
            next(self._sequence_ids), numbers, rules, int(priority), self._salt(cache_salt, adapter)
        )
        sequence.adapter = None if adapter is None else adapter.adapter
        completions = [Completion(0, sequence, _NO_PARAMS, None, [], _AS_IT_IS)]
        return Request(
            str(next(self._request_ids)), prompt_index, None, token_ids, completions, None, adapter
        )

    @property
    def images(self) -> "ImageReader | None":
        return None if isinstance(self._images, str) else self._images

    def require_images(self) -> "ImageReader":
        if isinstance(self._images, str):
            raise RequestError(f"this model takes no images: {self._images}")
        return self._images

    def require_task(self, verb: str, *tasks: str) -> PoolingSpec:
        if self.pooling is None or self.pooling.task not in tasks:
            remedy = '. To embed with it, start it with convert="embed"' if "embed" in tasks else ""
            raise RequestError(f"this model cannot {verb}: {self._purpose}{remedy}", "model")
        return self.pooling

    def require_generating(self) -> None:
        if self.pooling is not None:
            may = self.pooling.encoder.is_causal and not self.pooling.has_head
            remedy = '. To generate with it, start it with runner="generate"' if may else ""
            raise RequestError(f"this model cannot generate: {self._purpose}{remedy}", "model")

    @property
    def _purpose(self) -> str:
        return (
            "it generates text" if self.pooling is None else f"it is there to {self.pooling.task} and score"
        )

    def _salt(self, cache_salt: Any, adapter: HeldAdapter | None) -> bytes | None:
        if cache_salt is not None and not (isinstance(cache_salt, str) and cache_salt):
            raise RequestError(f"cache_salt must be a string that is not empty; got {cache_salt!r:.80}")
        if not self._config.cache_config.enable_prefix_caching:
            return None
        # Hashed, so that no salt can pass for the digest of another's block.
        return hashlib.sha256(repr((cache_salt, adapter and adapter.adapter.checksum)).encode()).digest()

    def prepare(self, params: SamplingParams) -> PreparedParams:
        """Does the part of `create` that prompts with the same parameters need only once."""
        self.require_generating()
        if not isinstance(params, SamplingParams):
            raise RequestError(f"sampling_params must be a SamplingParams; got {params!r:.80}")
        params = params.clone()
        if params.stop:
            self.tokenizer_for("stop")
        rules = self._token_rules(params)
        num_prompt_logprobs = self._count_logprobs("prompt_logprobs", params.prompt_logprobs)
        form = params.structured_outputs
        grammar_at = None if form is None else cache(partial(self._compile, form))
        if grammar_at is not None:
            grammar_at("optional" if self._thought_tags else None)  # A bad form is refused here.
        # What is kept of this copy while a prompt waits must not grow with its lists.
        params.stop = _shared(list, tuple(params.stop or ()))
        params.stop_token_ids = params.allowed_token_ids = params.bad_words = None
        params.logit_bias = params.structured_outputs = None
        return PreparedParams(params, rules, num_prompt_logprobs, grammar_at)

    def close(self) -> None:
        if "grammars" in vars(self):
            self.grammars.close()

    @cached_property
    def grammars(self) -> "GrammarCompiler":
        from compiled_llm.engine.grammar import GrammarCompiler

        tokenizer = self.tokenizer_for("structured_outputs")
        return GrammarCompiler(tokenizer, self._vocab_size, self._eos_token_ids)

    def tokenizer_for(self, purpose: str) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(f"{purpose} needs the tokenizer, which skip_tokenizer_init=True left out")
        return self._tokenizer

    def _stage_after(self, token_ids: list[int]) -> Stage:
        if self._thought_tags is None:
            return None
        ending = self.tokenizer_for("structured_outputs").decode(token_ids[-_ENDING:])
        return self._thought_tags.stage_after(ending)

    def _compile(self, form: StructuredOutputsParams, stage: Stage) -> "CheckedGrammar":
        if self._thought_tags and not isinstance(form, Framed) and not form.reasoning:
            form = framed(form, self.grammars.thoughts_first(self._thought_tags, stage))
        return self.grammars.compile(form)

    def _read_prompt(self, prompt: Any) -> tuple[str | None, list[int], list[PlacedTile]]:
        if not isinstance(prompt, Mapping):
            if not isinstance(prompt, str | list | tuple):
                raise RequestError(f"a prompt must be a string or a TokensPrompt; got {prompt!r:.80}")
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        for key in prompt:
            if key not in _PROMPT_KEYS:
                raise RequestError(f"unknown prompt key {key!r}{suggest(str(key), _PROMPT_KEYS)}")
        text, salt, images = prompt.get("prompt"), prompt.get("cache_salt"), []
        if sources := _images_of(prompt.get("multi_modal_data")):
            images = self.require_images().read(sources, prompt.get("mm_processor_kwargs"), salt)
        if "prompt_token_ids" in prompt:
            token_ids = as_token_ids("prompt_token_ids", prompt["prompt_token_ids"])
            token_ids = self.require_images().expand(token_ids, images) if images else token_ids
        elif isinstance(text, str) and images:
            token_ids = self.require_images().encode(text, images, add_special_tokens=True)
        elif isinstance(text, str):
            token_ids = self.tokenizer_for("a text prompt").encode(text)
        else:
            raise RequestError(f"a prompt needs text as 'prompt', or 'prompt_token_ids'; got {prompt!r:.80}")
        if not token_ids:
            raise RequestError("the prompt is empty; it needs at least one token")
        self.check_ids("the prompt", token_ids)
        return text, token_ids, self.require_images().place(token_ids, images, salt) if images else []

    def _image_spans(self, tiles: list[PlacedTile], length: int, adapter: HeldAdapter | None) -> ImageSpans:
        if adapter and adapter.changes_tower:
            raise RequestError(
                f"the adapter {adapter.request.name!r:.200} changes the vision tower, so it serves only "
                "text here; merge it into the model"
            )
        are_whole = self.require_images().vision.looks_ahead
        spans = ImageSpans(tiles, are_whole, PATCHES_AT_ONCE[self._config.device_config.device])
        size, most = tiles[0].tile.num_tokens, self._config.scheduler_config.max_num_batched_tokens or 0
        if are_whole and size > most:
            raise RequestError(
                f"an image's {size} tokens must run in one step, but max_num_batched_tokens is {most}"
            )
        if not all(spans.fits(pool, length) for pool in self._pools):
            raise RequestError(
                f"the KV cache has no room for an image's {size} tokens beside the model's window; raise "
                "kv_cache_memory_bytes or num_gpu_blocks_override"
            )
        return spans

    def _token_rules(self, params: SamplingParams) -> TokenRules:
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            self.check_ids(name, getattr(params, name) or ())
        penalties = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
        bias, allowed = params.logit_bias, params.allowed_token_ids
        # No mass at all still keeps the likeliest token.
        top_k, top_p = (1, 1.0) if params.top_p == 0 else (params.top_k, params.top_p)
        rules = TokenRules(
            max_tokens=self._max_model_len,
            sampling=SamplingSpec(
                temperature=params.temperature,
                top_k=top_k if 0 < top_k < self._vocab_size else 0,
                top_p=top_p,
                min_p=params.min_p,
                num_logprobs=self._count_logprobs("logprobs", params.logprobs),
                logit_bias=bias and _shared(dict, tuple(bias.items())),
                allowed_token_ids=allowed and _shared(list, frozenset(allowed)),
            ),
            min_tokens=params.min_tokens,
            eos_token_ids=frozenset() if params.ignore_eos else self._eos_token_ids,
            stop_token_ids=_shared(frozenset, frozenset(params.stop_token_ids or ())),
            bad_words=self._bad_word_ids(frozenset(params.bad_words or ())),
            penalties=None if penalties == (1, 0, 0) else penalties,
        )
        self._check_a_token_remains(rules)
        return rules

    def _output_limit(self, max_tokens: int | None, num_prompt_tokens: int) -> int:
        room_in_model = self._max_model_len - num_prompt_tokens
        if room_in_model < 1:
            raise ContextLengthError(
                f"the prompt has {num_prompt_tokens} tokens, but max_model_len is {self._max_model_len} for "
                "prompt and output together; shorten the prompt or raise max_model_len",
                num_prompt_tokens,
                self._max_model_len,
            )
        # The last token is never fed back, so it takes no slot.
        room_in_cache = self._cache_tokens + 1 - num_prompt_tokens
        limit = min(max_tokens or max(room_in_cache, 1), room_in_model)
        if limit > room_in_cache:
            raise ContextLengthError(
                f"a prompt of {num_prompt_tokens} tokens with up to {limit} of output can never fit the KV "
                f"cache of {self._cache_tokens} tokens; shorten the prompt, lower max_tokens, or raise "
                "kv_cache_memory_bytes or num_gpu_blocks_override",
                num_prompt_tokens + limit,
                self._cache_tokens + 1,
            )
        return limit

    def _encode_bad_words(self, words: frozenset[str]) -> tuple[list[int], ...]:
        """A word has other tokens after a space than at the start of a line, and both are banned."""
        spellings = {spelling for word in words for spelling in (word, word.lstrip(), " " + word.lstrip())}
        encoded = [
            self.tokenizer_for("bad_words").encode(spelling, add_special_tokens=False)
            for spelling in sorted(spellings)
            if spelling.strip() or spelling in words
        ]
        self.check_ids("bad_words", [token_id for word in encoded for token_id in word])
        return tuple(word for word in encoded if word)

    def _check_a_token_remains(self, rules: TokenRules) -> None:
        banned = {word[-1] for word in rules.bad_words}
        if rules.min_tokens:
            banned |= rules.eos_token_ids | rules.stop_token_ids
        if all(
            token_id in banned for token_id in rules.sampling.allowed_token_ids or range(self._vocab_size)
        ):
            raise RequestError(
                "bad_words, or the stop tokens that min_tokens holds back, can rule out every one of "
                "allowed_token_ids; allow at least one other token"
            )

    def _count_logprobs(self, name: str, requested: int | None) -> int | None:
        if requested is None:
            return None
        count = self._vocab_size if requested == -1 else min(requested, self._vocab_size)
        limit = self._config.model_config.max_logprobs
        if limit != -1 and count > limit:
            raise RequestError(
                f"{name}={requested} asks for more than max_logprobs={limit}; raise that option"
            )
        return count

    def check_ids(self, name: str, token_ids: Collection[int]) -> None:
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < self._vocab_size:
                raise RequestError(
                    f"{name} has the id {token_id}, outside the vocabulary (0 to {self._vocab_size - 1})"
                )

    def _check_priority(self, priority: int) -> None:
        if not is_integer(priority):
            raise RequestError(f"priority must be an integer; got {priority!r}")
        if priority and self._config.scheduler_config.scheduling_policy != "priority":
            raise RequestError("a priority has effect only with scheduling_policy='priority'")


def _images_of(data: Any) -> list[Any]:
    if data is None:
        return []
    if not isinstance(data, Mapping):
        raise RequestError(f"multi_modal_data must be a dict, as {{'image': ...}}; got {data!r:.80}")
    for kind, given in data.items():
        if kind != "image" and given is not None and not (isinstance(given, list) and not given):
            raise RequestError(f"multi_modal_data takes only 'image'; got {kind!r:.80}")
    images = data.get("image")
    is_several = isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4
    return [] if images is None else list(images) if is_several else [images]


@lru_cache(_MAX_SHARED)
def _shared(kind: type, items: tuple[Any, ...] | frozenset[int]) -> Any:
    """One collection for all requests that have these items."""
    return kind(items)


def _seeded(rules: TokenRules, seed: int | None, index: int) -> TokenRules:
    """Output i of a seeded request equals the only output of a request with that seed plus i."""
    if seed is None:
        return rules
    return dataclasses.replace(rules, sampling=dataclasses.replace(rules.sampling, seed=seed + index))
