"""Options of vLLM that this engine lacks, so that a message can say so instead of guessing at a typo."""

_ENGINE = """
    additional_config allowed_local_media_path calculate_kv_scales code_revision config_format
    convert cpu_offload_gb disable_cascade_attn disable_custom_all_reduce disable_sliding_window
    enable_expert_parallel enable_prompt_embeds
    guided_decoding_backend hf_config_path ignore_patterns kv_events_config kv_transfer_config
    limit_mm_per_prompt logits_processors long_prefill_token_threshold max_cpu_loras
    max_num_partial_prefills max_seq_len_to_capture mm_processor_kwargs model_loader_extra_config
    otlp_traces_endpoint override_generation_config pooler_config prefix_caching_hash_algo
    runner scheduler_cls structured_outputs_config
    swap_space task tokenizer_mode tokenizer_revision use_tqdm_on_load worker_cls worker_extension_cls
"""
_COMPILATION = """
    compile_cache_save_format cudagraph_copy_inputs dynamic_shapes_config use_inductor_graph_partition
    fuse_act_padding fuse_allreduce_rms fuse_attn_quant fuse_mla_dual_rms_norm
    fuse_rope_kvcache_cat_mla enable_sp fuse_gemm_comms
"""
UNSUPPORTED = frozenset((_ENGINE + _COMPILATION).split())
