"""From a body to a reply that is ready to run, or to a count."""

from compiled_llm.chat.conversation import Json
from compiled_llm.server.anthropic.protocol import CountBody, MessagesBody
from compiled_llm.server.anthropic.reply import MessagesReply
from compiled_llm.server.frontend import Frontend


def respond(frontend: Frontend, values: Json, tenant: int) -> MessagesReply:
    body = MessagesBody.read(values)
    stop = body.stop_sequences or body.stop
    return MessagesReply(
        frontend.start_chat(body.conversation(), body, tenant, body.max_tokens, stop=stop), body.stream
    )


def count_tokens(frontend: Frontend, values: Json, tenant: int) -> Json:
    body = CountBody.read(values)
    frontend.model(body)
    return {"input_tokens": len(frontend.chat_model.prompt(body.conversation())["prompt_token_ids"])}
