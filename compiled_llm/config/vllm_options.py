"""Options of vLLM that this engine lacks. One is accepted where its value asks for what happens anyway."""

import json
from typing import Any

_ENGINE = """
    calculate_kv_scales code_revision config_format
    cpu_offload_gb disable_cascade_attn disable_custom_all_reduce disable_sliding_window
    enable_expert_parallel enable_prompt_embeds
    guided_decoding_backend hf_config_path ignore_patterns kv_offloading_backend
    logits_processors long_prefill_token_threshold max_cpu_loras
    max_num_partial_prefills max_seq_len_to_capture model_loader_extra_config
    prefix_caching_hash_algo scheduler_cls
    swap_space task tokenizer_mode use_tqdm_on_load worker_cls worker_extension_cls
    chat_template_content_format disable_log_requests
    api_server_count data_parallel_address data_parallel_backend data_parallel_rpc_port
"""
_COMPILATION = """
    compile_cache_save_format cudagraph_copy_inputs dynamic_shapes_config use_inductor_graph_partition
    fuse_act_padding fuse_allreduce_rms fuse_attn_quant fuse_mla_dual_rms_norm
    fuse_rope_kvcache_cat_mla enable_sp fuse_gemm_comms
"""
UNSUPPORTED = frozenset((_ENGINE + _COMPILATION).split())

# No value of these changes a result. They size or switch off parts that this engine does not have.
_ANY_VALUE = ("swap_space", "max_seq_len_to_capture", "data_parallel_address", "data_parallel_rpc_port")
_HARMLESS_VALUES: dict[str, tuple[Any, ...]] = {
    "api_server_count": (1,),
    "data_parallel_backend": ("ray", "mp"),
    "chat_template_content_format": ("auto", "string"),
    "config_format": ("auto", "hf"),
    "cpu_offload_gb": (0,),
    "guided_decoding_backend": ("auto", "guidance"),
    "kv_offloading_backend": ("native",),
    "logits_processors": ([],),
    "long_prefill_token_threshold": (0,),
    "model_loader_extra_config": ({},),
    "prefix_caching_hash_algo": ("xxhash",),
    "task": ("auto", "generate"),
    "tokenizer_mode": ("auto", "hf"),
    "worker_cls": ("auto",),
    "worker_extension_cls": ("",),
}
# Their flags take no value.
SWITCHES: dict[str, tuple[bool, ...]] = {
    **dict.fromkeys(("disable_cascade_attn", "disable_custom_all_reduce", "use_tqdm_on_load"), (True, False)),
    **dict.fromkeys(("calculate_kv_scales", "disable_sliding_window", "enable_prompt_embeds"), (False,)),
    "disable_log_requests": (True,),
    "enable_expert_parallel": (False,),
    **dict.fromkeys(
        (name for name in _COMPILATION.split() if not name.endswith(("format", "config"))), (False,)
    ),
}


def is_harmless(name: str, value: Any) -> bool:
    """Whether it is an option that this engine lacks, with a value that needs none. Text may be JSON."""
    key = name.replace("-", "_")
    if key not in UNSUPPORTED:
        return False
    if value is None or key in _ANY_VALUE:
        return True
    allowed = (_HARMLESS_VALUES | SWITCHES).get(key, ())
    return value in allowed or (isinstance(value, str) and value.lower() in map(json.dumps, allowed))


def refusal(name: str) -> str:
    allowed = _HARMLESS_VALUES.get(name.replace("-", "_"))
    instead = f", or set it to {allowed[0]!r}" if allowed else ""
    return f"{name} is an option of vLLM that this engine does not have; remove it{instead}"
