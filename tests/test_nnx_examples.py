import contextlib
import io
import re
import runpy

import pytest

import rigs

EXAMPLES = rigs.ROOT / "examples"
VERDICTS = {
    "train.py": "It matches one device.",
    "decode.py": "It is close to the unquantised model.",
    "maxtext_layer.py": "The two layers agree.",
}


@pytest.fixture(scope="module")
def cpu_worker():
    """Imports and compiling take most of the time: one process, with XLA's quicker emitters."""
    flags = rigs.ENVIRONMENTS["cpu"]["XLA_FLAGS"]
    flags += " --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"
    with contextlib.closing(rigs.Rig("cpu", "xla", XLA_FLAGS=flags)) as worker:
        yield worker


def check_output(name, output, transports):
    assert f"transport: {transports}" in output
    assert VERDICTS[name] in output
    if name == "train.py":
        first, last = map(float, re.search(r"loss: (\S+) -> (\S+),", output).groups())
        assert last < first / 2


@pytest.mark.parametrize("name", VERDICTS)
def test_example_on_cpu(name, cpu_worker):
    path = str(EXAMPLES / name)

    def job(world):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            status = runpy.run_path(path)["main"]()
        return status, output.getvalue()

    status, output = cpu_worker.run(job, rigs.RANKS)
    assert status == 0, output
    check_output(name, output, "xla")


@pytest.mark.parametrize("name", VERDICTS)
def test_example_on_gpus(name, gpu):
    output = rigs.run_alone(EXAMPLES / name, **rigs.ENVIRONMENTS["gpus"])
    check_output(name, output, "direct, stream")
