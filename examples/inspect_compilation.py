"""Chooses what to compile, dumps every stage to ./dump, and prints what the compiler did."""

from compiled_llm import CompilationConfig, CompiledLLM, PassConfig, SamplingParams

config = CompilationConfig(
    cudagraph_capture_sizes=[1, 2, 4, 8],
    pass_config=PassConfig(fuse_silu_mul=False),
    debug_dump_path="dump",
)
with CompiledLLM("HuggingFaceTB/SmolLM2-135M-Instruct", compilation_config=config) as llm:
    (output,) = llm.generate("The capital of France is", SamplingParams(temperature=0))
    print(output.outputs[0].text)

    report = llm.compile_report()
    print(
        f"{report.pieces} pieces, {report.distinct_pieces} of them distinct; matches: {report.pass_matches}"
    )
    for bucket in report.buckets:
        if bucket.replays:
            print(bucket)
