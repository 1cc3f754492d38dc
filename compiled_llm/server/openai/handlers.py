"""From a body to a reply that is ready to run, or to an answer."""

import dataclasses
from typing import Any

from compiled_llm.chat.conversation import Json
from compiled_llm.requests.inputs import RequestError, TokensPrompt, is_integer
from compiled_llm.server import limits
from compiled_llm.server.bodies import blaming
from compiled_llm.server.frontend import Frontend
from compiled_llm.server.openai.protocol import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from compiled_llm.server.openai.replies import ChatReply, CompletionReply


def complete(frontend: Frontend, values: Json, tenant: int) -> CompletionReply:
    body, requests = CompletionBody.read(values), frontend.requests
    model, adapter = frontend.model(body)
    form = "structured_outputs" if body.structured_outputs else "response_format"
    with blaming(
        CompletionBody.model_fields, prompt_token_ids="prompt", text="prompt", structured_outputs=form
    ):
        scores_prompt = body.echo and body.logprobs is not None
        if body.echo:
            requests.tokenizer_for("echo")
        if scores_prompt and body.prompt_logprobs not in (None, body.logprobs):
            raise RequestError("prompt_logprobs must equal logprobs, which scores the prompt under echo")
        limit = frontend.defaults.max_tokens if body.max_tokens is None else body.max_tokens
        params = body.sampling_params(
            frontend.defaults,
            n=body.n,
            max_tokens=limit or 1,
            logprobs=body.logprobs,
            structured_outputs=body.structure(),
            prompt_logprobs=body.logprobs if scores_prompt else body.prompt_logprobs,
        )
        prepared, made = requests.prepare(params), []
        for index, each in enumerate(_prompts(body)):
            prompt = frontend.truncated(_tokenized(frontend, each, body), body, limit)
            prompt["cache_salt"] = body.salt(tenant)
            made.append(requests.create(prompt, prepared, body.priority, index, adapter))
    return CompletionReply(body, model, made)


def chat(frontend: Frontend, values: Json, tenant: int) -> ChatReply:
    body = ChatBody.read(values)
    form = "tools" if body.tools else "structured_outputs" if body.structured_outputs else "response_format"
    with blaming(ChatBody.model_fields, prompt="messages", logprobs="top_logprobs", structured_outputs=form):
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true")
        started = frontend.start_chat(
            body.conversation(body.messages, body.structure()),
            body,
            tenant,
            body.max_completion_tokens or body.max_tokens,
            body.add_special_tokens,
            n=body.n,
            logprobs=body.top_logprobs if body.logprobs else None,
            prompt_logprobs=body.prompt_logprobs,
        )
    return ChatReply(body, started)


def tokenize(frontend: Frontend, values: Json, tenant: int) -> Json:
    body = TokenizeBody.read(values)
    frontend.model(body)
    if body.prompt is not None and body.messages is None:
        tokens = frontend.requests.tokenizer_for("/tokenize").encode(
            body.prompt, body.add_special_tokens is not False
        )
    elif body.messages is not None and body.prompt is None:
        conversation = dataclasses.replace(body.conversation(body.messages), cache_salt=f"{tenant}:")
        prompt = frontend.chat_model.prompt(conversation, bool(body.add_special_tokens))
        tokens = prompt["prompt_token_ids"]
    else:
        raise RequestError("give either prompt or messages", "prompt")
    return {"count": len(tokens), "max_model_len": frontend.max_model_len, "tokens": tokens}


def detokenize(frontend: Frontend, values: Json, tenant: int) -> Json:
    body = DetokenizeBody.read(values)
    frontend.model(body)
    with blaming(["tokens"]):
        frontend.requests.check_ids("tokens", body.tokens)
    return {"prompt": frontend.requests.tokenizer_for("/detokenize").decode(body.tokens)}


def _prompts(body: CompletionBody) -> list[Any]:
    several = isinstance(body.prompt, list) and body.prompt and not is_integer(body.prompt[0])
    prompts = body.prompt if several else [body.prompt]
    if (count := len(prompts) * body.n) > limits.MAX_OUTPUTS:
        raise RequestError(f"prompt and n ask for {count} outputs; the limit is {limits.MAX_OUTPUTS}")
    if not all(isinstance(prompt, str | list) for prompt in prompts):
        raise RequestError("prompt must be a string, a list of token ids, or a list of either")
    return prompts


def _tokenized(frontend: Frontend, prompt: str | list[int], body: CompletionBody) -> TokensPrompt:
    if isinstance(prompt, list):
        return TokensPrompt(prompt_token_ids=prompt)
    token_ids = frontend.requests.tokenizer_for("a text prompt").encode(prompt, body.add_special_tokens)
    return TokensPrompt(prompt_token_ids=token_ids, prompt=prompt)
