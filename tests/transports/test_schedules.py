"""How XLA schedules a group that overlaps, in programs compiled for H100s that are not there.

That takes JAX's CUDA plugin, but neither a GPU nor CUDA's libraries.
"""

import functools
import importlib.util
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe
from jax_moe_comm._matmul import selection
from jax_moe_comm._transports.cuda import overlap

from test_grouped_matmul import patched

RANKS, TOKENS, TOP_K, EXPERTS, WIDTH = 2, 4096, 2, 4, 8192
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 85000000000 memory_bandwidth: 3350000000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}
"""
# Dense matmuls become calls of cuBLAS, and custom calls need no handlers.
OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_mock_custom_calls": True}


@pytest.fixture(scope="module")
def mesh():
    try:
        layout = {"target_config": H100, "topology": f"1x1x{RANKS}"}
        return Mesh(topologies.get_topology_desc("h100", "cuda", **layout).devices, ("ep",))
    except NotImplementedError:
        pytest.skip("JAX's CUDA plugin is not installed")


def shaped(mesh, *shape, dtype=jnp.bfloat16, spec="ep"):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(spec)))


def lower(mesh, function, overlap=True):
    """`function(ep, x, ids, w)` is a rank's program."""
    ep = moe.Group(mesh, "ep", transport="direct", overlap=overlap)
    specs = {"mesh": mesh, "in_specs": P("ep"), "out_specs": P("ep")}
    return jax.jit(jax.shard_map(functools.partial(function, ep), **specs)).lower(
        shaped(mesh, RANKS * TOKENS, WIDTH),
        shaped(mesh, RANKS * TOKENS, TOP_K, dtype=np.int32),
        shaped(mesh, RANKS * WIDTH, WIDTH),
    )


def schedule(lowered):
    """Each call, and the matmuls between its start and its done, or None if it has no start."""
    text = lowered.compile(OPTIONS).as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S))
    calls, wrapped = [], set()

    def name_of_call(line):
        if found := re.search(r'custom_call_target="jax_moe_comm_(\w+)"', line):
            return found[1].removesuffix("_async")
        callee = re.search(r"(?:calls|to_apply)=%([\w.-]+)", line)
        assert callee, f"a start that wraps no call: {line}"
        wrapped.add(callee[1])
        return name_of_call(bodies[callee[1]])

    for body in bodies.values():
        under_way = {}
        for line in body.splitlines():
            if start := re.match(r"\s*%(\S+) = .* (?:call|async)-start\(.*_xla_stream", line):
                assert '_xla_stream_annotation="collective"' in line
                calls.append((name_of_call(line), under_way.setdefault(start[1], [])))
            elif done := re.search(r"-done\(%([\w.-]+)\)", line):
                under_way.pop(done[1], None)
            elif matmul := re.search(r'custom_call_target="\w*?(cublas|grouped_matmul)', line):
                for beside in under_way.values():
                    beside.append(matmul[1])
    others = "".join(body for name, body in bodies.items() if name not in wrapped)
    exchanges = r'target="jax_moe_comm_((?:re)?dispatch|weighted_redispatch|combine|lend)'
    return calls + [(name, None) for name in re.findall(exchanges, others)]


def beside_two_matmuls(ep, x, ids, w):
    return ep.combine(*ep.dispatch(x, ids, num_experts=EXPERTS)), x @ w @ w.T


def test_independent_work_goes_between_each_start_and_done(mesh):
    expected = [("dispatch", ["cublas"]), ("combine", ["cublas"])]
    assert schedule(lower(mesh, beside_two_matmuls)) == expected


def test_without_overlap_no_call_is_asynchronous(mesh):
    expected = [("dispatch", None), ("combine", None)]
    assert schedule(lower(mesh, beside_two_matmuls, overlap=False)) == expected


def test_derivatives_and_row_collectives_in_a_loop_are_on_the_collective_stream(mesh):
    def program(ep, x, ids, w):
        @jax.checkpoint
        def layer(x, _):
            rows, route = ep.dispatch(ep.all_to_all(x), ids, num_experts=EXPERTS)
            return ep.combine(jnp.sin(rows), route, x[:, :TOP_K]) + x @ w @ w.T, None

        y, pull_back = jax.vjp(lambda x: lax.scan(layer, x, length=3)[0], x)
        return pull_back(y)

    calls = schedule(lower(mesh, program))
    assert {name for name, _ in calls} == {
        "dispatch",
        "redispatch",
        "weighted_redispatch",
        "combine",
    }
    assert all(beside is not None for _, beside in calls)
    assert sum(len(beside) for _, beside in calls) > 2  # The forward pass has only two.


def test_grouped_matmuls_that_share_sms_go_between_each_start_and_done(mesh):
    def program(ep, x, ids, w):
        matmul = functools.partial(moe.grouped_matmul, group_sizes=ids[0, :1], shared_sms=16)
        trip = ep.combine(*ep.dispatch(x, ids, num_experts=EXPERTS))
        return trip, matmul(matmul(x, w[None]), w[None])

    with patched(selection, "_obstacle", lambda _: None):  # This install may have no kernels.
        calls = schedule(lower(mesh, program))
    assert calls == [("dispatch", ["grouped_matmul"]), ("combine", ["grouped_matmul"])]


@pytest.mark.parametrize("passes", ["forwards", "both"])
def test_a_scan_over_layers_copies_no_weights(mesh, passes):
    if jax.__version_info__ < (0, 11) or not importlib.util.find_spec("_jax_moe_comm_cuda"):
        pytest.skip("XLA passes slices only from jax 0.11 on, and to handlers that it knows")
    one = Mesh(mesh.devices[:1], ("ep",))
    sizes = {"num_experts": 64, "top_k": 2, "param_dtype": jnp.bfloat16}
    layer = moe.Layer(moe.Group(one, "ep", transport="direct"), 1024, 1024, **sizes)
    shapes, _ = jax.eval_shape(layer.init, jax.random.key(0))
    stack = {name: shaped(one, 3, *like.shape, spec=None) for name, like in shapes.items()}

    def loss(stack, x):
        return lax.scan(lambda x, params: (layer(params, {}, x)[0], None), x, stack)[0].sum()

    program = jax.jit(loss if passes == "forwards" else jax.grad(loss))
    compiled = program.lower(stack, shaped(one, 16, 1024)).compile(OPTIONS)
    assert compiled.memory_analysis().temp_size_in_bytes < shapes["up"].size


@pytest.mark.parametrize(("options", "expected"), [({}, 0), ({"shared_sms": 20}, 20)])
def test_only_its_own_argument_makes_a_grouped_matmul_share_sms(mesh, options, expected):
    def program(ep, x, ids, w):
        before = moe.grouped_matmul(x, w[None, :, :128], ids[0, :1], **options)
        return moe.grouped_matmul(ep.all_to_all(before), w[None, :128], ids[0, :1], **options)

    with patched(selection, "_obstacle", lambda _: None):
        shared = re.findall(r"shared_sms = (\d+)", lower(mesh, program).as_text())
    assert shared == [str(expected)] * 2


@pytest.mark.parametrize(
    ("flags", "capability", "reason"),
    [
        ("--xla_gpu_enable_latency_hiding_scheduler=false", "9.0", "XLA_FLAGS turns"),
        ("", "8.0", "for compute capability 8.0"),
        ("--xla_gpu_enable_latency_hiding_scheduler", "8.0", None),
        ("", "10.0", None),
    ],
)
def test_it_says_once_why_nothing_will_overlap(monkeypatch, recwarn, flags, capability, reason):
    mesh = jax.sharding.AbstractMesh((RANKS,), ("ep",))
    ep = moe.Group(mesh, "ep", transport="direct", overlap=True)
    program = jax.shard_map(ep.all_to_all, mesh=mesh, in_specs=P("ep"), out_specs=P("ep"))
    jax.devices()  # XLA reads its flags now.
    monkeypatch.setenv("XLA_FLAGS", flags)
    monkeypatch.setattr(overlap, "_reasons_given", set())
    device = types.SimpleNamespace(compute_capability=capability)
    with patched(overlap, "lowering_device", lambda _: device):
        for rows in (4, 8):
            jax.jit(program).trace(shaped(mesh, rows, 2)).lower(lowering_platforms=("cuda",))
    said = [str(warning.message) for warning in recwarn if "not overlap" in str(warning.message)]
    assert [reason in message for message in said] == [True] * bool(reason)
