"""Gives a script every engine flag. Try: python engine_flags.py -O1 --max-model-len 1k"""

import argparse

from compiled_llm import LLM, EngineArgs, SamplingParams

parser = argparse.ArgumentParser()
parser.add_argument("--prompt", default="Once upon a time")
EngineArgs.add_cli_args(parser)
parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
options = vars(parser.parse_args())
prompt = options.pop("prompt")

llm = LLM(**options)
(output,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=32))
print(f"{prompt!r} -> {output.outputs[0].text!r}")
