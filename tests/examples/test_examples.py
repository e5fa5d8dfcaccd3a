import re

import jax
import pytest

import jax_moe_comm as moe
from jax_moe_comm._doctor import diagnosis

import rigs

PAGES = [rigs.ROOT / "README.md", *sorted((rigs.ROOT / "docs").glob("*.md"))]


def test_demo_on_cpu():
    output = rigs.run_alone(rigs.ROOT / "examples" / "demo.py", JAX_PLATFORMS="cpu")
    assert "8 x cpu, transport: xla" in output
    assert "It matches the dense layer." in output


def test_demo_on_gpus(gpu):
    output = rigs.run_alone(rigs.ROOT / "examples" / "demo.py", **rigs.ENVIRONMENTS["gpus"])
    assert "transport: direct\n" in output
    assert "It matches the dense layer." in output


@pytest.mark.parametrize("page", [p.name for p in PAGES if "```python" in p.read_text()])
def test_the_code_in_the_docs(page):
    """A page's blocks run as one program, in which each `print` says what it prints."""
    text = next(p for p in PAGES if p.name == page).read_text()
    code = "".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    output = rigs.run_alone("-c", code, **rigs.ENVIRONMENTS["cpu"])
    assert output.strip()
    for promised in re.findall(r"print\(.*\)  # Prints (.*)", code):
        assert promised in output


def test_doctor_on_cpu():
    output = rigs.run_alone("-m", "jax_moe_comm", "doctor", **rigs.ENVIRONMENTS["cpu"])
    assert f"jax {jax.__version__}" in output
    assert "direct: cannot work here: it needs NVIDIA GPUs" in output
    assert "xla: works" in output
    assert "grouped_matmul\n  a loop of dense matmuls" in output
    assert output.endswith("All is well.\n")


def test_doctor_on_gpus(gpu):
    output = rigs.run_alone("-m", "jax_moe_comm", "doctor", **rigs.ENVIRONMENTS["gpus"])
    assert all(f"{name}: works" in output for name in ("direct", "stream", "xla"))
    assert " SMs; links: " in output
    assert output.endswith("All is well.\n")


def test_doctor_fails_on_wrong_tokens(monkeypatch, capsys):
    combine = moe.Group.combine
    monkeypatch.setattr(moe.Group, "combine", lambda *arguments: combine(*arguments) + 1)
    assert not diagnosis.examine()
    assert "xla: FAILED: device 0 got wrong tokens back" in capsys.readouterr().out
