"""Engines for tests. Those with the same options share their compiled code through the cache."""

from compiled_llm import CompiledLLM

SMALL = {"dtype": "float32", "max_num_seqs": 16, "max_num_batched_tokens": 96, "device": "cpu"}
GRAPH_MODES = ["NONE", "PIECEWISE", "FULL", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE"]
FUSIONS = ["fuse_add_rms_norm", "fuse_silu_mul", "fuse_rope_kvcache"]
MATMUL_FUSIONS = ["fuse_residual_matmul", "fuse_norm_matmul"]
# A Llama then has both kinds of piece: its first is Inductor's, and the others are written directly.
MIXED = {"pass_config": {"fuse_embedding": False}}


def start(model, compilation=None, **options):
    compilation = {"cudagraph_capture_sizes": [1, 2, 4, 8], **(compilation or {})}
    return CompiledLLM(model, compilation_config=compilation, **{**SMALL, **options})


def runner_of(llm):
    return llm._engine.runner


def replayed(llm):
    return {(bucket.kind, bucket.size) for bucket in llm.compile_report().buckets if bucket.replays}


def metric(llm, name):
    return next(metric.value for metric in llm.get_metrics() if metric.name.endswith(name))
