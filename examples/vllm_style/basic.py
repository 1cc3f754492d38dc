"""Completes a batch of prompts."""

from compiled_llm import LLM, SamplingParams

prompts = ["The capital of France is", "Water boils at", "A compiler is a program that"]
params = SamplingParams(temperature=0.8, top_p=0.95, max_tokens=24)

llm = LLM(model="HuggingFaceTB/SmolLM2-135M-Instruct", seed=1, trust_remote_code=True, tensor_parallel_size=1)
for output in llm.generate(prompts, params):
    print(f"{output.prompt!r} -> {output.outputs[0].text!r}")
