"""Ranks the endings of a sentence by log-probability, passing token ids in."""

from compiled_llm import LLM, SamplingParams, TokensPrompt

llm = LLM(model="HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", enforce_eager=True)
tokenizer = llm.get_tokenizer()

stem = tokenizer.encode("The capital of Italy is the city of")
endings = [" Rome", " Oslo", " Buenos Aires"]
prompts = [
    TokensPrompt(prompt_token_ids=stem + tokenizer.encode(ending, add_special_tokens=False))
    for ending in endings
]
outputs = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
for ending, output in zip(endings, outputs, strict=True):
    positions = range(len(stem), len(output.prompt_token_ids))
    score = sum(output.prompt_logprobs[at][output.prompt_token_ids[at]].logprob for at in positions)
    print(f"{ending!r} -> {score:.2f}")
