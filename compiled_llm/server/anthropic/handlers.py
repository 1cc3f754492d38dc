"""From a body to a reply that is ready to run, or to a count."""

import dataclasses

from compiled_llm.chat.conversation import Json
from compiled_llm.server.anthropic.protocol import CountBody, MessagesBody
from compiled_llm.server.anthropic.reply import MessagesReply
from compiled_llm.server.frontend import Frontend


def respond(frontend: Frontend, values: Json, tenant: int) -> MessagesReply:
    body = MessagesBody.read(values)
    stop = body.stop_sequences or body.stop
    conversation = body.conversation(frontend.takes_images)
    return MessagesReply(
        frontend.start_chat(conversation, body, tenant, body.max_tokens, stop=stop), body.stream
    )


def count_tokens(frontend: Frontend, values: Json, tenant: int) -> Json:
    body = CountBody.read(values)
    frontend.model(body)
    conversation = dataclasses.replace(body.conversation(frontend.takes_images), cache_salt=body.salt(tenant))
    return {"input_tokens": len(frontend.chat_model.prompt(conversation)["prompt_token_ids"])}
