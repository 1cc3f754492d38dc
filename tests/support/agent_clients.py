"""Tool loops through the OpenAI Agents SDK and LiteLLM: `python FILE URL KEY CONTEXT`."""

import asyncio
import json
import os
import sys

# Nothing may be fetched or reported.
os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
    LITELLM_MODE="PRODUCTION",
    HF_HUB_OFFLINE="1",
)
URL, KEY, CONTEXT = sys.argv[1:]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}


def only_loopback(event, arguments):
    host = (
        arguments[0]
        if event == "socket.getaddrinfo"
        else arguments[1][0]
        if event == "socket.connect"
        else None
    )
    if host not in (None, "127.0.0.1", b"127.0.0.1"):
        raise PermissionError(f"a client tried to reach {host}")


def weather(city: str) -> str:
    """The forecast."""
    return f"Sunny in {city}"


async def through_agents():
    import agents
    import openai

    agents.set_tracing_disabled(True)
    client, answers = openai.AsyncOpenAI(base_url=f"{URL}/v1", api_key=KEY, max_retries=0), []
    for kind in (agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel):
        agent = agents.Agent(
            "a", instructions="Be brief.", tools=[agents.function_tool(weather)], model=kind("tiny", client)
        )
        answers.append((await agents.Runner.run(agent, "Weather?")).final_output)
        streamed = agents.Runner.run_streamed(agent, "Weather?")
        async for _ in streamed.stream_events():
            pass
        answers.append(streamed.final_output)
    return answers


def through_litellm():
    import litellm

    litellm.telemetry, litellm.disable_hf_tokenizer_download = False, True
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    for model, base in (
        ("openai/tiny", f"{URL}/v1"),
        ("openai/responses/tiny", f"{URL}/v1"),
        ("anthropic/tiny", URL),
    ):
        options = {"model": model, "api_base": base, "api_key": KEY, "max_tokens": 200, "num_retries": 0}
        for stream in (False, True):
            history = [{"role": "user", "content": "Weather?"}]
            for _ in range(2):
                reply = litellm.completion(messages=history, tools=tools, stream=stream, **options)
                message = (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message
                history.append(message)
                for call in message.tool_calls or ():
                    result = weather(**json.loads(call.function.arguments))
                    history.append({"role": "tool", "tool_call_id": call.id, "content": result})
            yield message.content
        try:
            litellm.completion(messages=[{"role": "user", "content": "x" * int(CONTEXT)}], **options)
        except litellm.ContextWindowExceededError:
            continue
        yield "no overflow"


sys.addaudithook(only_loopback)
print(json.dumps([*asyncio.run(through_agents()), *through_litellm()]))
