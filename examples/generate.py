"""Completes prompts, then answers a chat message."""

from compiled_llm import CompiledLLM, SamplingParams

with CompiledLLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    greedy = SamplingParams(temperature=0, max_tokens=32)
    for output in llm.generate(["The capital of France is", "def add(a, b):"], greedy):
        print(f"{output.prompt}{output.outputs[0].text}\n")

    sampled = SamplingParams(temperature=0.8, top_p=0.95, max_tokens=64, seed=1)
    (reply,) = llm.chat([{"role": "user", "content": "Why is the sky blue?"}], sampled)
    print(reply.outputs[0].text)
