"""Streams a reply, and then asks for JSON that fits a schema, with OpenAI's client.

Start a server first: compiled-llm serve HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys

from openai import OpenAI
from pydantic import BaseModel, Field


class Capital(BaseModel):
    country: str = Field(max_length=20)
    city: str = Field(max_length=20)


base_url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"
client = OpenAI(base_url=base_url, api_key="unused")
request = {
    "model": client.models.list().data[0].id,
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0,
    "max_tokens": 100,
}

for chunk in client.chat.completions.create(**request, stream=True):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
print(client.chat.completions.parse(**request, response_format=Capital).choices[0].message.parsed)
