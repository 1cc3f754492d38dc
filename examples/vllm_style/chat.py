"""Answers several conversations in one batch, starting from the model's own sampling defaults."""

from compiled_llm import LLM

llm = LLM(model="HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=1024, disable_log_stats=True)
params = llm.get_default_sampling_params()
params.max_tokens = 48
params.temperature = 0

questions = ["What is the capital of Japan?", "Name three primary colours."]
system = {"role": "system", "content": "Answer in one sentence."}
conversations = [[system, {"role": "user", "content": question}] for question in questions]
for question, output in zip(questions, llm.chat(conversations, params, use_tqdm=False), strict=True):
    print(f"{question!r} -> {output.outputs[0].text!r}")
