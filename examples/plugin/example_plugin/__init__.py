"""Adds a model, an attention backend, a pass and the flag that turns the pass on.

This module is imported even for --help, so it names the others by import path and leaves torch to them.
"""

from typing import Any

from compiled_llm.plugins import AttentionBackend, Plugin, config, option


@config
class ExampleOptions:
    """Options of the example plugin."""

    expand_silu: bool = option(False, "Rewrite silu(x) as x * sigmoid(x).", shapes_code=True)


def engine_options(options: ExampleOptions) -> dict[str, Any]:
    if not options.expand_silu:
        return {}
    return {
        "compilation_config": {
            "custom_passes": ["example_plugin.passes:ExpandSilu"],
            # The built-in fusion would take every SiLU first.
            "pass_config": {"fuse_silu_mul": False},
        }
    }


def register(plugin: Plugin) -> None:
    plugin.add_model("SharpLlamaForCausalLM", "example_plugin.model:SharpLlama")
    # heads_first is the layout in which the CPU kernels write the cache.
    plugin.add_attention_backend(
        AttentionBackend("sdpa", "example_plugin.attention", heads_first=True, devices=("cpu",))
    )
    plugin.add_options(ExampleOptions, engine_options)
