import re

import pytest

import rigs

VERDICTS = {
    "train.py": "It matches one device.",
    "decode.py": "It is close to the unquantised model.",
    "maxtext_layer.py": "The two layers agree.",
}


def check_example(name, rig_kind, transports):
    output = rigs.run_alone(rigs.ROOT / "examples" / name, **rigs.ENVIRONMENTS[rig_kind])
    assert f"transport: {transports}" in output
    assert VERDICTS[name] in output
    if name == "train.py":
        first, last = map(float, re.search(r"loss: (\S+) -> (\S+),", output).groups())
        assert last < first / 2


@pytest.mark.parametrize("name", VERDICTS)
def test_example_on_cpu(name):
    check_example(name, "cpu", "xla")


@pytest.mark.parametrize("name", VERDICTS)
def test_example_on_gpus(name, gpu):
    check_example(name, "gpus", "direct, stream")
