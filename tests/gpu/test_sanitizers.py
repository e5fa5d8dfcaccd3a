"""compute-sanitizer finds nothing in the kernels, with options under which it does find faults."""

import re
import shutil
import subprocess

import inference_cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_moe_comm as moe

import rigs
import test_experts
import test_fp8_matmul
import test_grouped_matmul
from cases import assert_same, draw, draw_ids, run
from fused_cases import Case
from mixed import draw_step, flags_with, mixed_calls
from rigs.one_gpu import gpu_process

TOOLS = ["memcheck", "racecheck", "synccheck"]
# Findings are printed as they come. A worker that dies as it exits leaves no summary.
CLEAN = r"=+ COMPUTE-SANITIZER\n(=+ \w+ SUMMARY: 0 .*\n)?"


def sanitizer(tool, directory):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on PATH")
    return [
        "compute-sanitizer",
        f"--tool={tool}",
        "--kernel-name=kns=3moe",
        f"--log-file={directory}/%p.log",
        "--report-api-errors=no",
        # It crashes when it follows the many ptxas processes that XLA starts.
        "--target-processes=application-only",
    ]


def test_each_tool_finds_a_planted_fault(gpu, tmp_path):
    source, program = rigs.ROOT / "tests" / "gpu" / "planted_faults.cu", tmp_path / "faults"
    commands = [[*sanitizer(tool, tmp_path), program, tool] for tool in TOOLS]
    subprocess.run(["nvcc", "-arch=native", "-o", program, source], check=True)
    for command in commands:
        subprocess.run(command, timeout=60)
        (log,) = tmp_path.glob("*.log")
        assert "moe::" in log.read_text(), command
        assert not re.fullmatch(CLEAN, log.read_text())
        log.unlink()


@pytest.mark.rigs("processes")
@pytest.mark.parametrize("tool", TOOLS)
def test_the_kernels_are_clean(own_rig, tmp_path, tool):
    rng = np.random.default_rng(35)
    arguments, expected = draw_step(rng, 2)
    ids, x = draw_ids(rng, 2, 12, 3, 4, "messy"), draw(rng, (2, 12, 1160), jnp.bfloat16)
    many_ids = draw_ids(rng, 2, 1030, 2, 4, "messy")

    def quantised(ep, x, ids, wire):
        rows, route = ep.dispatch((x, x[:, :33]), ids, num_experts=4, wire=wire)
        return (
            jax.vjp(lambda y, w: ep.combine(y, route, w, wire=wire), rows[0], x[:, :3])[1](x),
            rows,
            ep.combine(rows[1], route, wire=wire),
        )

    def too_large_for_the_cache(ep, ids, layout):
        x = jnp.ones((len(ids), 12 * 1024), jnp.bfloat16)
        return ep.combine(*ep.dispatch(x, ids, num_experts=4, layout=layout))[:, -1]

    def calls(ep, arguments, x, ids, many_ids):
        # Only `direct` has other kernels for such a combine.
        layouts = [moe.PerRank(), moe.Ragged(many_ids.size)] * (ep.transports == ("direct",))
        return (
            mixed_calls(ep, *arguments),
            [quantised(ep, x, ids, wire) for wire in ("fp8", "nvfp4")],
            ep.dispatch(many_ids, many_ids, num_experts=4, layout=moe.PerRank()),
            [too_large_for_the_cache(ep, many_ids, layout) for layout in layouts],
        )

    flags = flags_with("--xla_gpu_enable_command_buffer=")
    rig = own_rig(2, sanitizer(tool, tmp_path), XLA_FLAGS=flags)
    options, case = {"timeout": 120, "num_sms": 2}, Case(ranks=2, tokens=70, style="one expert")
    results, *_ = run(rig, calls, arguments, x, ids, many_ids, group_options=options)
    if rig.transport == "direct":
        both = run(rig, case.both_ways, *case.draw(), group_options=options)
        jax.tree.map(assert_same, *both)
    small = inference_cases.Case(18, 528, 144, 4, 2, inference_cases.FP8)
    y = run(
        rig, lambda ep, *a: small.layer(ep)({}, *a)[0], *small.by_ranks(2), group_options=options
    )
    small.assert_right(*small.draw(2), y.reshape(small.tokens, -1))
    rig.finish()
    logs = [log.read_text() for log in tmp_path.glob("*.log")]
    assert len(logs) == 2
    for log in logs:
        assert re.fullmatch(CLEAN, log), log[:6000]
    jax.tree.map(assert_same, results, expected)


def check_matmuls_and_experts():
    test_experts.check_sorting(700, 3, 5, 2000)
    test_grouped_matmul.check(test_grouped_matmul.Case(150, 72, 136, (2, 1)))
    for kind, dtype in {"clamped": "bfloat16", "relu": "float32"}.items():
        test_experts.check(test_experts.Case(70, 2, 72, 136, (2, 1), kind, dtype))
    test_experts.check(test_experts.Case(70, 2, 72, 136, (2, 1), rank=8))
    test_experts.check(test_experts.Case(40, 3, 136, 144, (2, 1), rank=3, is_fp8=True))
    for name in ("biases", "fp8, short blocks and biases"):
        inference_cases.check(inference_cases.SMALL_CASES[name])
    test_fp8_matmul.check(70, 144, 48, (2, 1), "bfloat16")


@pytest.mark.parametrize("tool", TOOLS)
def test_the_experts_kernels_are_clean(gpu, tmp_path, tool):
    flags = flags_with("--xla_gpu_enable_command_buffer=")
    # Outside XLA's pool, each array is an allocation of its own, whose bounds the tool knows.
    settings = {"XLA_FLAGS": flags, "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    with gpu_process(1, sanitizer(tool, tmp_path), **settings) as run:
        for kernels in ("fastest", "mma_sync"):
            run(kernels, check_matmuls_and_experts)
    (log,) = (log.read_text() for log in tmp_path.glob("*.log"))
    assert re.fullmatch(CLEAN, log), log[:6000]
