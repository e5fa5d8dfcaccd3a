"""What each transport lowers to. None of it needs a GPU."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe
from jax_moe_comm._runtime import devices, selection, spec


def lower(
    function, *, platform="cuda", transport="direct", shape=(8,), tokens=16, layout=None, wire=None
):
    """Lowers `function(layer, x, weights)`, where the layer is a round trip in a `shard_map`."""
    names = ("ep", "model")[: len(shape)]
    mesh = AbstractMesh(shape, names, axis_types=(AxisType.Auto,) * len(shape))
    ep = moe.Group(mesh, "ep", transport=transport)

    @jax.shard_map(mesh=mesh, in_specs=P("ep"), out_specs=P("ep"), axis_names={"ep"})
    def layer(x, ids, weights):
        rows, route = ep.dispatch(x, ids, num_experts=256, layout=layout or moe.Ragged(), wire=wire)
        return ep.combine(
            rows, route, None if isinstance(layout, moe.PerRank) else weights, wire=wire
        )

    def program(x, ids, weights):
        return function(lambda x, weights: layer(x, ids, weights), x, weights)

    arguments = [
        jax.ShapeDtypeStruct(
            (shape[0] * tokens, width), dtype, sharding=NamedSharding(mesh, P("ep"))
        )
        for width, dtype in ((128, jnp.bfloat16), (2, jnp.int32), (2, jnp.float32))
    ]
    return jax.jit(program).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def forward(layer, x, weights):
    return layer(x, weights)


def backward(layer, x, weights):
    return jax.vjp(layer, x, weights)[1](x)


def custom_calls(text):
    return collections.Counter(re.findall(r"custom_call @jax_moe_comm_(?:nvshmem_)?(\w+)", text))


@pytest.mark.parametrize("layout", [moe.Ragged(), moe.PerExpert(), moe.PerRank()], ids=repr)
@pytest.mark.parametrize("wire", [None, "fp8"])
@pytest.mark.parametrize("transport", ["direct", "stream", "nvshmem"])
def test_each_call_is_one_custom_call(transport, wire, layout):
    text = lower(forward, transport=transport, layout=layout, wire=wire)
    assert custom_calls(text) == {"dispatch": 1, "combine": 1}
    assert set(re.findall(r"= \"?stablehlo\.(\w+)", text)) <= {
        "custom_call",
        "optimization_barrier",
        "partition_id",
        "reshape",
    }


def test_both_gradients_of_combine_come_from_one_call():
    text = lower(backward)
    assert custom_calls(text) == {"dispatch": 1, "weighted_redispatch": 1, "combine": 1}
    assert "gives_dots = true" in text
    assert "gives_rows = true" in text


def test_the_rows_gradient_has_zero_padding_even_if_the_rows_have_none():
    text = lower(backward, layout=moe.Ragged(zero_padding=False))
    paddings = dict(re.findall(r"@jax_moe_comm_(\w+).*zero_padding = (\w+)", text))
    assert (paddings["dispatch"], paddings["weighted_redispatch"]) == ("false", "true")


def test_stream_needs_no_scratch_memory():
    assert set(re.findall(r"tensor<(\d+)xui8>", lower(backward, transport="stream"))) == {"1"}


@pytest.mark.parametrize(("wire", "row_bytes"), [("fp8", 128 + 4), ("nvfp4", 64 + 8 + 4)])
def test_xla_rows_travel_quantised(wire, row_bytes):
    text = lower(forward, platform="cpu", transport="xla", wire=wire)
    swapped = re.findall(r"all_to_all.*-> tensor<\d+x(\w+)>", text)
    assert swapped.count(f"{row_bytes}xui8") == 2
    assert not any(shape.startswith("128x") for shape in swapped)


def test_partly_manual_mesh():
    assert custom_calls(lower(forward, shape=(4, 2))) == {"dispatch": 1, "combine": 1}


def test_a_batch_with_one_routing_is_one_call():
    text = lower(lambda layer, x, w: jax.vmap(layer, (0, None))(jnp.stack([x, x]), w))
    assert custom_calls(text) == {"dispatch": 1, "combine": 1}
    assert "while" not in text


def test_equal_groups_lower_alike():
    assert lower(forward) == lower(forward)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_xla_needs_no_native_code(platform):
    text = lower(backward, platform=platform, transport="xla")
    assert "all_to_all" in text
    assert "custom_call" not in text


def test_xla_memory_follows_the_rows_that_move():
    """Room for the worst case between each pair of 64 ranks would be 32 times the rows sent."""
    tokens, layout = 1024, moe.Ragged(capacity_factor=1.25)
    text = lower(
        forward, platform="cpu", transport="xla", shape=(64,), tokens=tokens, layout=layout
    )
    sizes = {np.prod(list(map(int, dims.split("x")))) for dims in re.findall(r"<([\dx]+)x\w", text)}
    whole_input = 64 * tokens * 128
    assert max(sizes - {whole_input}) <= 2 * (tokens * 2 * 128)


@pytest.mark.parametrize("has_kernels", [True, False])
@pytest.mark.parametrize("transport", ["direct", "stream", "nvshmem"])
def test_a_compile_only_mesh_loads_the_handlers_if_it_can(monkeypatch, transport, has_kernels):
    loaded = set()

    def library(name="direct"):
        if not has_kernels:
            raise moe.CommError("this install has no CUDA kernels")
        loaded.add(name)

    monkeypatch.setattr(selection, "library", library)
    monkeypatch.setattr(devices, "require_cuda", lambda device: None)
    monkeypatch.setattr(spec, "is_compile_only", lambda device: True)
    ep = moe.Group(Mesh(jax.devices(), ("ep",)), "ep", transport=transport)
    assert ep.transports == (transport,)
    assert loaded == ({"direct", transport} if has_kernels else set())


def lower_collective(function, transport, ranks=8, dtype=jnp.bfloat16, check_vma=False):
    mesh = AbstractMesh((ranks,), ("ep",))
    ep = moe.Group(mesh, "ep", transport=transport)
    arguments = [
        jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P("ep")))
        for shape, dtype in [((ranks * ranks * 3, 10), dtype), ((ranks * ranks, 2), jnp.int32)]
    ]
    specs = {"mesh": mesh, "in_specs": P("ep"), "out_specs": P("ep"), "check_vma": check_vma}
    mapped = jax.shard_map(lambda *a: function(ep, *a), **specs)
    return jax.jit(mapped).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def there_and_back(ep, x, splits):
    return ep.all_to_all_v_2d_inverse(*ep.all_to_all_v_2d(x, splits, capacity=50), capacity=len(x))


def ragged(ep, x, splits):
    return ep.ragged_all_to_all(x, x + x, *[splits[:, 0]] * 4)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int8, jnp.float4_e2m1fn])
@pytest.mark.parametrize(
    ("function", "calls"),
    [
        (there_and_back, {"dispatch": 1, "combine": 1}),
        (ragged, {"redispatch": 2}),
        (lambda ep, x, _: ep.all_to_all(x), {"redispatch": 1}),
        (lambda ep, x, _: ep.put(x, [(0, 1)]), {"redispatch": 1}),
        (lambda ep, x, _: ep.broadcast(x), {"combine": 1}),
    ],
)
def test_row_collectives_use_the_same_movers(function, calls, dtype):
    text = lower_collective(function, "direct", dtype=dtype)
    assert custom_calls(text) == calls
    assert not re.search("while|case|all_to_all |all_reduce|collective_permute", text)


@pytest.mark.parametrize("transport", ["direct", "stream", "nvshmem", "xla"])
def test_row_collectives_and_their_gradients_lower_for_256_ranks(transport):
    def calls(ep, x, splits):
        def all_of_them(x):
            return ep.broadcast(ep.all_to_all(ragged(ep, there_and_back(ep, x, splits), splits)))

        return jax.vjp(all_of_them, x)[1](x)

    assert bool(custom_calls(lower_collective(calls, transport, 256))) == (transport != "xla")


@pytest.mark.parametrize(("x64", "check_vma"), [(False, False), (False, True), (True, False)])
@pytest.mark.parametrize(
    ("transport", "dtype"),
    [("direct", jnp.float8_e4m3fn), ("stream", jnp.float32), ("xla", jnp.bfloat16)],
)
def test_every_call_lowers_for_cuda_without_implicit_promotion(transport, dtype, x64, check_vma):
    def calls(ep, x, splits):
        lists, ids = [jnp.tile(splits[:, 0], 17)] * 4, jnp.tile(splits, (3, 1))

        def all_of_them(x):
            rows, route = ep.dispatch(x, ep.slot_ids(ids, lists[0]), num_experts=34, wire="nvfp4")
            x = ep.combine(ep.redispatch(x, route, x[:, :2]), route, x[:, :2], wire="fp8")
            x = ep.combine(*ep.dispatch(x, ids, num_experts=4, layout=moe.PerRank()))
            x = ep.all_to_all_indexed(x, *[splits[:, 0]] * 4, capacity=len(x))
            x = ep.ragged_all_to_all(x, x, *lists, axis_index_groups=[[1], [0]])
            x = ep.move_experts(
                ragged(ep, there_and_back(ep, x, splits), splits), ids.ravel(), ids.ravel()
            )
            return ep.put(ep.broadcast(ep.all_to_all(x)), [(0, 1)]), (rows, route.row_experts)

        out, pull_back, others = jax.vjp(all_of_them, x, has_aux=True)
        return out, pull_back(out), others

    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.enable_x64(x64),
    ):
        text = lower_collective(calls, transport, 2, dtype, check_vma)
    assert len(custom_calls(text)) == (0 if transport == "xla" else 4)


def test_move_experts_swaps_its_tables_once_for_all_leaves():
    text = lower_collective(
        lambda ep, x, plan: ep.move_experts([x, x[:, :3], x[:, :5]], plan.ravel()), "direct"
    )
    assert custom_calls(text) == {"redispatch": 1 + 3}


def test_calls_carry_their_names():
    mesh = AbstractMesh((2,), ("ep",))
    ep = moe.Group(mesh, "ep", transport="direct")
    mapped = jax.shard_map(
        lambda x: ep.put(ep.all_to_all(x), []), mesh=mesh, in_specs=P("ep"), out_specs=P("ep")
    )
    x = jax.ShapeDtypeStruct((4,), jnp.float32, sharding=NamedSharding(mesh, P("ep")))
    text = jax.jit(mapped).trace(x).lower(lowering_platforms=("cuda",)).as_text(debug_info=True)
    assert {"moe_all_to_all", "moe_put"} <= set(re.findall(r"(moe_\w+)/", text))
