"""Adds a pass of our own. It takes the model's first norm, which the fusions before it leave as plain ops."""

import torch

from compiled_llm import CompilationConfig, CompiledLLM, Pattern, PatternPass, SamplingParams


class UseNormKernel(PatternPass):
    def patterns(self, context):
        def search(x, weight, eps):
            wide = x.float()
            return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps) * weight).to(x.dtype)

        def replace(x, weight, eps):
            return context.ops.kernel("rms_norm")(x, weight, eps)

        # Any shapes and any epsilon match; these are only to trace `search` with.
        examples = [context.example(4, 8), context.example(8, dtype=torch.float32), 0.123]
        yield Pattern(search, replace, examples, when=lambda x, weight, eps: x.ndim == 2)


if __name__ == "__main__":
    config = CompilationConfig(custom_passes=[UseNormKernel])
    with CompiledLLM("HuggingFaceTB/SmolLM2-135M-Instruct", compilation_config=config) as llm:
        (output,) = llm.generate("The capital of France is", SamplingParams(temperature=0))
        print(output.outputs[0].text)
        print(llm.compile_report().pass_matches)
