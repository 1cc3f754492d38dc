"""From a body to a reply that is ready to run."""

from compiled_llm.chat.conversation import Conversation, Json, thinking_variables
from compiled_llm.requests.inputs import ContextLengthError, RequestError
from compiled_llm.server.bodies import blaming
from compiled_llm.server.errors import as_api_error
from compiled_llm.server.frontend import Frontend
from compiled_llm.server.responses.items import as_items, as_messages
from compiled_llm.server.responses.protocol import ResponsesBody
from compiled_llm.server.responses.reply import ResponsesReply, refusal_events


def respond(frontend: Frontend, values: Json, tenant: int) -> ResponsesReply:
    """The store has already put any earlier items into the input."""
    body = ResponsesBody.read(values)
    if "message.output_text.logprobs" in body.include:
        raise RequestError("log-probabilities come only from /v1/chat/completions", "include")
    try:
        return _start(frontend, body, tenant)
    except ContextLengthError as overflow:
        if not body.stream:
            raise
        # As OpenAI does. Codex knows an overflow only by this event, and only then shortens its history.
        error = as_api_error(overflow)
        error.events = refusal_events(body, frontend.model(body)[0], error)
        raise error from None


def _start(frontend: Frontend, body: ResponsesBody, tenant: int) -> ResponsesReply:
    items = as_items(body.input)
    tools, callees = body.read_tools(items)
    names = {"prompt": "input", "messages": "input", "max_tokens": "max_output_tokens"}
    with blaming(ResponsesBody.model_fields, structured_outputs="tools" if tools else "text", **names):
        conversation = Conversation(
            messages=as_messages(body.instructions, items, frontend.takes_images),
            tools=tools,
            tool_choice=body.read_tool_choice(),
            form=body.text.form(),
            template_variables=body.variables(thinking_variables(body.reasoning.effort)),
            mm_processor_kwargs=body.mm_processor_kwargs,
            cache_salt=body.salt(tenant),
        )
        if body.truncation == "auto":
            length = frontend.max_model_len
            room = min(body.max_output_tokens or length, length // 4)
            conversation = frontend.chat_model.shortened(conversation, length - room)
        return ResponsesReply(
            body, frontend.start_chat(conversation, body, tenant, body.max_output_tokens), callees
        )
