"""Gets from the fields of a request to the prompts that the engine takes."""

from typing import Any

from compiled_llm.chat.templates import render_conversation
from compiled_llm.requests.inputs import RequestError, TokensPrompt, is_integer
from compiled_llm.server import limits
from compiled_llm.server.openai.protocol import CompletionBody, Json, TemplateFields
from compiled_llm.tokenizer import Tokenizer

# Transformers would take these as its own arguments. The first would let a client run a template of its own.
_RESERVED_VARIABLES = frozenset(
    (
        *("chat_template", "conversation", "messages", "tools", "tokenize", "tokenizer", "tokenizer_kwargs"),
        *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
    )
)


def completion_prompts(body: CompletionBody) -> list[Any]:
    several = isinstance(body.prompt, list) and body.prompt and not is_integer(body.prompt[0])
    prompts = body.prompt if several else [body.prompt]
    if (count := len(prompts) * body.n) > limits.MAX_OUTPUTS:
        raise RequestError(f"prompt and n ask for {count} outputs; the limit is {limits.MAX_OUTPUTS}")
    if not all(isinstance(prompt, str | list) for prompt in prompts):
        raise RequestError("prompt must be a string, a list of token ids, or a list of either")
    return prompts


def chat_prompt(
    tokenizer: Tokenizer, template: str | None, messages: list[Json], fields: TemplateFields
) -> TokensPrompt:
    for name in _RESERVED_VARIABLES.intersection(fields.chat_template_kwargs):
        raise RequestError(f"chat_template_kwargs cannot set {name}")
    tools = [tool.model_dump(exclude_unset=True) for tool in fields.tools]
    limits.check_schema_length("tools", tools)
    options = fields.chat_template_kwargs | {
        "chat_template": template,
        "tools": tools or None,
        "add_generation_prompt": fields.add_generation_prompt,
        "continue_final_message": fields.continue_final_message,
    }
    try:
        return render_conversation(tokenizer, messages, **options)
    except RequestError as error:
        raise RequestError(str(error), "messages") from None
