"""Asks several questions about one text, whose blocks are computed once, with its own buckets."""

from compiled_llm import LLM, SamplingParams

llm = LLM(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    enable_prefix_caching=True,
    gpu_memory_utilization=0.5,
    max_num_seqs=8,
    compilation_config={
        "cudagraph_capture_sizes": [1, 2, 4, 8],
        "splitting_ops": ["vllm::unified_attention_with_output"],
    },
)
text = (
    "The lighthouse on Skerry Point was built in 1874. It is painted red and white, stands thirty metres "
    "tall, and was kept by the Morrow family until it was automated in 1961.\n"
)
params = SamplingParams(temperature=0, max_tokens=16, stop=["\n"])
for question in ["When was the lighthouse built?", "Who kept it?", "How tall is it?"]:
    (output,) = llm.generate(f"{text}Question: {question}\nAnswer:", params, use_tqdm=False)
    print(f"{question!r} -> {output.outputs[0].text!r} ({output.num_cached_tokens} tokens cached)")
