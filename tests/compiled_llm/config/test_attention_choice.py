import sys

import pytest

from model_executor.attention.backends import AttentionBackend, register_attention_backend


def choice(config):
    return config.attention_config.attention_backend, config.cache_config.block_size


def test_triton_without_flash_attn(on_gpu, caplog):
    assert choice(on_gpu()) == ("triton", 16)
    assert not caplog.records
    with pytest.raises(
        ValueError, match=r"not installed .*compiled-llm\[flash-attn\].*here: reference, triton"
    ):
        on_gpu(attention_backend="FLASH_ATTN")


def test_flash_attn_only_when_asked_for(on_gpu, flash_attn):
    assert choice(on_gpu()) == ("triton", 16)
    assert choice(on_gpu(attention_backend="flash_attn")) == ("flash_attn", 256)
    assert choice(on_gpu(attention_backend="flash_attn", block_size=512)) == ("flash_attn", 512)
    assert choice(on_gpu(attention_backend="TRITON_ATTN")) == ("triton", 16)
    assert choice(on_gpu(optimization_level=0)) == ("reference", 16)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"block_size": 16}, "multiple of 256, not 16"),
        ({"dtype": "float32"}, "float16 or bfloat16, not float32"),
        ({"capability": (7, 5)}, "8.0 or more, not 7.5"),
        ({"hf_overrides": {"head_dim": 20}}, "at most 256, not 20"),
        ({"hf_overrides": {"head_dim": 264}}, "at most 256, not 264"),
    ],
)
def test_unusable_flash_attn_is_refused(on_gpu, flash_attn, options, reason):
    with pytest.raises(ValueError, match=reason):
        on_gpu(attention_backend="flash_attn", **options)


def test_a_flash_attn_that_fails_to_import_is_refused(on_gpu, monkeypatch, tmp_path):
    (tmp_path / "flash_attn.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flash_attn")
    with pytest.raises(ValueError, match="undefined symbol"):
        on_gpu(attention_backend="flash_attn")


@pytest.mark.parametrize(
    "options",
    [{"attention_backend": "triton"}, {"attention_backend": "flash_attn"}, {"kernel_backend": "triton"}],
)
def test_gpu_backends_run_on_cpu_only_under_the_interpreter(resolve, flash_attn, monkeypatch, options):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    config = resolve(**options)
    assert options.items() <= (vars(config.attention_config) | vars(config.kernel_config)).items()
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(ValueError, match=r"the device is cpu|cpu or reference on cpu"):
        resolve(**options)


def test_cpu_backends_are_refused_on_cuda(on_gpu):
    with pytest.raises(ValueError, match="it runs on cpu, and the device is cuda"):
        on_gpu(attention_backend="cpu")
    with pytest.raises(ValueError, match="triton or reference on cuda"):
        on_gpu(kernel_backend="cpu")


def test_cuda_without_triton(on_gpu, monkeypatch):
    monkeypatch.setattr("model_executor.attention.backends.is_installed", lambda package: False)
    with pytest.raises(ValueError, match="needs the triton package"):
        on_gpu()


def test_unknown_backend(resolve):
    with pytest.raises(ValueError, match="did you mean 'flash_attn'"):
        resolve(attention_backend="flash_atn")


def test_a_name_cannot_be_registered_twice():
    with pytest.raises(ValueError, match="already another attention backend named 'cpu'"):
        register_attention_backend(AttentionBackend("cpu", "elsewhere"))
