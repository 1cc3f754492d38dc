"""An LLM inference engine built on torch.compile."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from compilation.config import CompilationConfig, CompilationMode, CUDAGraphMode, PassConfig
    from compilation.passes import GraphPass as GraphPass
    from compilation.passes import PassContext as PassContext
    from compilation.passes import Pattern as Pattern
    from compilation.passes import PatternPass as PatternPass
    from compiled_llm.api.async_llm import AsyncLLM
    from compiled_llm.api.llm import LLM, CompiledLLM
    from compiled_llm.api.step_thread import EngineDeadError
    from compiled_llm.config.engine import EngineConfig
    from compiled_llm.config.engine_args import AsyncEngineArgs, EngineArgs
    from compiled_llm.config.speculative import SpeculativeConfig
    from compiled_llm.executor.interface import RankFailedError as RankFailedError
    from compiled_llm.replicas.data import GenerationStage as GenerationStage
    from compiled_llm.requests.inputs import RequestError, TextPrompt, TokensPrompt
    from compiled_llm.requests.lora_request import LoRARequest
    from compiled_llm.requests.outputs import CompletionOutput, Logprob, RequestOutput
    from compiled_llm.requests.sampling_params import RequestOutputKind, SamplingParams
    from compiled_llm.requests.structured_outputs import StructuredOutputsParams

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "CUDAGraphMode",
    "CompilationConfig",
    "CompilationMode",
    "CompiledLLM",
    "CompletionOutput",
    "EngineArgs",
    "EngineConfig",
    "EngineDeadError",
    "LoRARequest",
    "Logprob",
    "PassConfig",
    "RequestError",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "SpeculativeConfig",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]

# Names are imported on first use, so that `--help` and other light paths pay only for what they touch.
_EXPORTS = {
    "compilation.config": ("CompilationConfig", "CompilationMode", "CUDAGraphMode", "PassConfig"),
    # These import torch, so they are left out of __all__.
    "compilation.passes": ("GraphPass", "PassContext", "Pattern", "PatternPass"),
    "compiled_llm.api.async_llm": ("AsyncLLM",),
    "compiled_llm.config.engine": ("EngineConfig",),
    "compiled_llm.api.step_thread": ("EngineDeadError",),
    "compiled_llm.config.engine_args": ("AsyncEngineArgs", "EngineArgs"),
    "compiled_llm.executor.interface": ("RankFailedError",),
    "compiled_llm.requests.inputs": ("RequestError", "TextPrompt", "TokensPrompt"),
    "compiled_llm.api.llm": ("LLM", "CompiledLLM"),
    "compiled_llm.requests.lora_request": ("LoRARequest",),
    "compiled_llm.requests.outputs": ("CompletionOutput", "Logprob", "RequestOutput"),
    "compiled_llm.replicas.data": ("GenerationStage",),
    "compiled_llm.requests.sampling_params": ("RequestOutputKind", "SamplingParams"),
    "compiled_llm.config.speculative": ("SpeculativeConfig",),
    "compiled_llm.requests.structured_outputs": ("StructuredOutputsParams",),
}


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *(name for names in _EXPORTS.values() for name in names)})


def _refuse_shadowed_packages() -> None:
    """Our other packages have common names, and a file beside the user's script is found before them."""
    root = Path(__file__).resolve().parent.parent
    for name in ("kv", "compilation", "model_executor"):
        spec = sys.modules[name].__spec__ if name in sys.modules else importlib.util.find_spec(name)
        if spec is None:
            continue
        found = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), name))
        if found.resolve() != (root / name / "__init__.py").resolve():
            raise ImportError(f"{found} shadows the package {name!r} of compiled-llm; rename or move it")


_refuse_shadowed_packages()
