"""What users install works away from the checkout."""

import site
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_generates_text(source, pytestconfig, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    requirement = f"git+{pytestconfig.rootpath.as_uri()}"
    if source == "wheel":
        run("git", "clone", "--quiet", pytestconfig.rootpath, "clone")
        run(sys.executable, "-m", "build", "--outdir", "dist", "clone")
        (requirement,) = tmp_path.glob("dist/*.whl")
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "--quiet", "--no-deps", requirement)
    # Lends it our dependencies. The .pth files there, and so the checkout's own install, stay unread.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))

    assert str(packages) in run("venv/bin/python", "-c", "import compilation; print(compilation.__file__)")
    prompt = ["--prompt", "The capital of France is", "--temperature", "0", "--max-tokens", "4"]
    command = ["venv/bin/compiled-llm", "generate", "HuggingFaceTB/SmolLM2-135M-Instruct", *prompt]
    assert "Paris" in run(*command, "-O2", "-cc.enable_cache=false")
