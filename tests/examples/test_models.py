import contextlib
import io
import re
import runpy

import jax
import pytest

import rigs

EXAMPLES = rigs.ROOT / "examples"
# The examples are users' programs, and they and optax rely on JAX's default promotion.
DEFAULT_PROMOTION = {"JAX_NUMPY_RANK_PROMOTION": "allow", "JAX_NUMPY_DTYPE_PROMOTION": "standard"}
VERDICTS = {
    "train.py": "It matches one device.",
    "decode.py": "It is close to the unquantised model.",
    "maxtext_layer.py": "The two layers agree.",
}


def check_output(name, output, transports):
    assert f"transport: {transports}" in output
    assert VERDICTS[name] in output
    assert name != "decode.py" or re.search(r"[1-9][\d,]* tokens a second", output)
    if name == "train.py":
        first, last = map(float, re.search(r"loss: (\S+) -> (\S+),", output).groups())
        assert last < first / 2
        assert re.findall(r"dropped choices: (\d+)", output) == ["0", "0"]


@pytest.mark.rigs("cpu")
@pytest.mark.parametrize("name", VERDICTS)
def test_example_on_cpu(name, rig):
    path = str(EXAMPLES / name)

    def job(world):
        with (
            contextlib.redirect_stdout(io.StringIO()) as output,
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            status = runpy.run_path(path)["main"]()
        return status, output.getvalue()

    status, output = rig.run(job, rigs.RANKS)
    assert status == 0, output
    check_output(name, output, "xla")


@pytest.mark.parametrize("name", VERDICTS)
def test_example_on_gpus(name, gpu):
    output = rigs.run_alone(EXAMPLES / name, **rigs.ENVIRONMENTS["gpus"], **DEFAULT_PROMOTION)
    check_output(name, output, "direct")


def check_training(output, transport):
    first, last = re.search(rf"transport: {transport}, loss: (\S+) -> (\S+)", output).groups()
    assert float(last) < float(first) / 2


@pytest.mark.parametrize("name", ["with_optax", "with_linen", "with_equinox", "pipeline"])
def test_a_layer_trains_on_cpus(name):
    settings = rigs.ENVIRONMENTS["cpu"] | DEFAULT_PROMOTION
    check_training(rigs.run_alone(EXAMPLES / f"{name}.py", **settings), "xla")


@pytest.mark.parametrize("name", ["with_optax", "with_linen", "with_equinox"])
def test_a_layer_trains_on_gpus(name, gpu):
    settings = rigs.ENVIRONMENTS["gpus"] | DEFAULT_PROMOTION
    check_training(rigs.run_alone(EXAMPLES / f"{name}.py", **settings), "direct")
