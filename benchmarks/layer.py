"""Times the Flax layer, forwards and backwards in bfloat16, and prints a JSON line for each case.

`one_rank`: the whole layer on one GPU, beside PyTorch's grouped matmuls alone.
`adapters`: the same with LoRA, beside a step that trains all weights.
`ranks`: the layer on real routings, on all GPUs of the host or as 8 ranks on its only one.
`balance`: `Group.balance` by itself, on the same ranks.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import json
import os
import pathlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from inference import draw_arrays
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe
from jax_moe_comm.nnx import MoE, Router

import expert_matmul

Array = jax.Array
Figures = dict[str, Any]

HERE = pathlib.Path(__file__).parent
TOKENS, TOP_K = expert_matmul.TRAINING_TOKENS, 8
REAL = expert_matmul.Shape(2048, 1408, 64, 6)  # DeepSeek-V2-Lite
BALANCED_EXPERTS, BALANCES_A_PROGRAM = 256, 50
ROUTERS = (
    Router(),
    Router(score="sigmoid", num_groups=8, top_groups=4, selection_bias=True, scale=2.5),
)


def forward_backward(layer: MoE, x: Array, cotangent: Array) -> Any:
    """The gradients of `x` and of all weights, the router's too."""
    y, pull_back, stats = jax.vjp(lambda layer, x: layer(x), layer, x, has_aux=True)
    return y, stats, pull_back(cotangent)


def abstract_layer(ep: moe.Group, hidden: int, intermediate: int, **options: Any) -> MoE:
    options |= {"param_dtype": jnp.bfloat16}
    return nnx.eval_shape(lambda: MoE(ep, hidden, intermediate, rngs=nnx.Rngs(0), **options))


def one_rank(routing: str | None) -> Iterator[Figures]:
    ep = moe.Group(Mesh(np.array(jax.devices()[:1]), ("ep",)), "ep")

    def compile_layer(shape: expert_matmul.Shape, router: Router) -> Any:
        options = {"num_experts": shape.experts, "top_k": shape.top_k, "router": router}
        layer = abstract_layer(ep, shape.hidden, shape.intermediate, **options)
        x = jax.ShapeDtypeStruct((TOKENS, shape.hidden), jnp.bfloat16)
        return layer, jax.jit(forward_backward).lower(layer, x, x).compile()

    with concurrent.futures.ThreadPoolExecutor() as pool:  # Compiling takes most of the time.
        shapes = expert_matmul.SHAPES | {"deepseek-v2-lite": REAL}
        compiled = {
            name: [pool.submit(compile_layer, shape, router) for router in ROUTERS]
            for name, shape in shapes.items()
        }
        drawn = pool.map(expert_matmul.draw_matmuls, shapes.values())

    def figures(name: str, matmuls: Any, x: Array, router: np.ndarray) -> Figures:
        values = dict(zip(("gate", "up", "down"), (each[1] for each in matmuls), strict=True))
        values["router"] = jnp.asarray(router.astype(jnp.bfloat16))
        values["selection_bias"] = jnp.zeros(router.shape[1])
        ours = []
        for layer, program in (job.result() for job in compiled[name]):
            nnx.update(layer, {key: values[key] for key in nnx.state(layer)})
            ours.append(expert_matmul.in_jax(program, layer, x, matmuls[2][2][:TOKENS]))
        stats = ours[0][0]()[1]
        theirs = expert_matmul.in_torch(matmuls, stats.expert_load)
        plain, grouped, torch_seconds = expert_matmul.seconds_per_call(*ours, theirs)
        ep.check()
        return {
            "shape": name,
            "largest_group": int(stats.expert_load.max()),
            "ms": round(plain * 1e3, 3),
            "deepseek_router_ms": round(grouped * 1e3, 3),
            "torch_matmuls_ms": round(torch_seconds * 1e3, 3),
            "ratio": round(plain / torch_seconds, 3),
            "dropped": int(stats.dropped),
        }

    for (name, shape), matmuls in zip(shapes.items(), drawn, strict=True):
        x, size = matmuls[0][0][:TOKENS], (shape.hidden, shape.experts)
        router = np.random.default_rng(0).standard_normal(size) / shape.hidden**0.5
        yield {"routing": "uniform"} | figures(name, matmuls, x, router)
        for task, layers in (np.load(routing) if routing and shape == REAL else {}).items():
            ids = max(layers[:, :TOKENS], key=lambda ids: np.bincount(ids.ravel()).max())
            yield {"routing": task} | figures(
                name, matmuls, jnp.asarray(choosing(ids)), np.eye(*size)
            )


def adapters(_: str | None) -> Iterator[Figures]:
    """Memory is XLA's figure for temporaries and results, which include the gradients."""
    ep = moe.Group(Mesh(np.array(jax.devices()[:1]), ("ep",)), "ep")
    shape, lora = expert_matmul.SHAPES["qwen3-30b-a3b"], moe.LoRA(16)
    ways: dict[str, dict[str, Any]] = {
        "all weights": {},
        "adapters": {"lora": lora},
        "adapters over fp8": {"lora": lora, "quantization": "fp8"},
    }
    x = expert_matmul.draw(0, (TOKENS, shape.hidden))

    def prepare(experts: int, options: dict[str, Any]) -> tuple[Any, ...]:
        sizes = {"num_experts": experts, "top_k": shape.top_k, "param_dtype": jnp.bfloat16}
        layer = moe.Layer(ep, shape.hidden, shape.intermediate, **sizes, **options)

        def both_passes(params: Any, state: Any, x: Array) -> Any:
            y, pull_back = jax.vjp(lambda params, x: layer(params, state, x)[0], params, x)
            return y, pull_back(x)

        arrays = [draw_arrays(likes) for likes in jax.eval_shape(layer.init, jax.random.key(0))]
        return jax.jit(both_passes).lower(*arrays, x).compile(), *arrays, x

    with concurrent.futures.ThreadPoolExecutor() as pool:
        jobs = {
            n: [pool.submit(prepare, n, way) for way in ways.values()] for n in (shape.experts, 128)
        }
    for experts, own in jobs.items():
        runs = [job.result() for job in own]
        times = expert_matmul.seconds_per_call(*(expert_matmul.in_jax(*run) for run in runs))
        for way, (program, *_arguments), seconds in zip(ways, runs, times, strict=True):
            memory = program.memory_analysis()
            mib = (memory.temp_size_in_bytes + memory.output_size_in_bytes) >> 20
            yield {"experts": experts, "trained": way, "ms": round(seconds * 1e3, 3), "mib": mib}


def choosing(ids: np.ndarray) -> np.ndarray:
    """Tokens whose first values tell a router that is an identity matrix to make these choices."""
    x = np.random.default_rng(0).standard_normal((len(ids), REAL.hidden), np.float32)
    x[:, : REAL.experts] = 0
    np.put_along_axis(x, ids.astype(np.int32), 1, axis=1)
    return x.astype(jnp.bfloat16)


def ranks(routing: str | None) -> Iterator[Figures]:
    if routing is None:
        raise SystemExit("the part 'ranks' needs --routing")
    routings = dict(np.load(routing))
    yield from on_all_ranks(functools.partial(time_layers, routings=routings))


def balance(_: str | None) -> Iterator[Figures]:
    yield from on_all_ranks(time_balance)


def on_all_ranks(job: Callable[[Any], list[Figures]]) -> list[Figures]:
    sys.path.append(str(HERE.parent / "tests" / "support"))
    import rigs

    is_shared = rigs.gpu_count() == 1
    kind, memory = ("threads", "0.08") if is_shared else ("gpus", "0.8")
    settings = {"PYTHONPATH": str(HERE), "XLA_PYTHON_CLIENT_MEM_FRACTION": memory}
    # The rigs do not autotune, and without that only cuBLAS is fair to the batched matmuls.
    settings["XLA_FLAGS"] = (
        rigs.ENVIRONMENTS[kind]["XLA_FLAGS"] + " --xla_gpu_enable_triton_gemm=false"
    )
    with contextlib.closing(rigs.Rig(kind, "auto", **settings)) as rig:
        return rig.run_each(job, 8 if is_shared else rigs.gpu_count())[0]


def seconds_per_run(program: Any, *arguments: Any) -> float:
    """The difference of a long and a short series leaves out the cost of starting one."""

    def elapsed(runs: int) -> float:
        start = time.perf_counter()
        for _ in range(runs):
            results = None  # With the same addresses in every run, XLA need not update its graph.
            results = program(*arguments)
        jax.block_until_ready(results)
        return time.perf_counter() - start

    elapsed(4)
    return float(np.median([elapsed(8) - elapsed(2) for _ in range(3)])) / 6


def time_balance(world: Any) -> list[Figures]:
    mesh = world.mesh()
    ep = world.group(mesh, transport="auto")
    scores = np.random.default_rng(0).gumbel(size=(ep.size * TOKENS, BALANCED_EXPERTS))
    scores += np.linspace(0, 2, BALANCED_EXPERTS)  # Every rank but the last has to borrow.
    ids = world.put(mesh, np.argsort(scores)[:, -TOP_K:].astype(np.int32))

    @jax.shard_map(mesh=mesh, in_specs=P("ep"), out_specs=P("ep"))
    def repeated(ids: Array) -> Array:
        for _ in range(BALANCES_A_PROGRAM):
            slot_ids, _ = ep.balance(ids, num_experts=BALANCED_EXPERTS)
            # This changes nothing, but has each call wait for the one before. It is timed too.
            ids = jnp.where(slot_ids < 0, slot_ids, ids)
        return ids

    program = jax.jit(repeated).lower(ids).compile()
    seconds = seconds_per_run(program, ids) / BALANCES_A_PROGRAM
    ep.check()
    kernels = program.as_text().count('custom_call_target="jax_moe_comm_choose_slots"')
    if kernels != BALANCES_A_PROGRAM:
        raise RuntimeError(f"XLA has left {kernels} of {BALANCES_A_PROGRAM} calls in the program")
    return [{"ranks": ep.size, "us": round(seconds * 1e6, 1)}]


def time_layers(world: Any, routings: dict[str, np.ndarray]) -> list[Figures]:
    """Runs each routing's most uneven layer."""
    mesh, records = world.mesh(), []
    ep, top_k = world.group(mesh, transport="auto"), next(iter(routings.values())).shape[-1]
    inputs = {}
    for name, layers in routings.items():
        ids = max(layers, key=lambda ids: rows_by_rank(ids, ep.size).max()).astype(np.int32)
        inputs[name] = world.put(mesh, (choosing(ids), ids))
    router = world.put(mesh, np.eye(REAL.hidden, REAL.experts, dtype=jnp.bfloat16), P())
    shapes = [(REAL.hidden, REAL.intermediate)] * 2 + [(REAL.intermediate, REAL.hidden)]
    per_rank = functools.partial(jax.shard_map, mesh=mesh, in_specs=P("ep"), out_specs=P("ep"))
    weights = jax.jit(
        per_rank(
            lambda _: [expert_matmul.draw(0, (REAL.experts // ep.size, *s)) for s in shapes],
            check_vma=False,
        )
    )(inputs[name][1])
    spares_of = jax.jit(per_rank(lambda ids: ep.balance(ids, num_experts=REAL.experts)[1]))
    tell_all = jax.jit(per_rank(lambda own: ep.all_to_all(jnp.tile(own, ep.size))))

    modes = {"dropless": None, "capacity 1.25": 1.25, "room for all": REAL.experts / top_k}
    programs = {}
    for mode, factor in modes.items():
        options = {"num_experts": REAL.experts, "top_k": top_k, "capacity_factor": factor}
        layer = abstract_layer(ep, REAL.hidden, REAL.intermediate, **options)
        layer.router, layer.gate, layer.up, layer.down = map(nnx.Param, [router, *weights])
        programs[mode] = layer, jax.jit(step).lower(layer, inputs[name][0]).compile()
    spares = {name: world.call(ep, spares_of, ids) for name, (_, ids) in inputs.items()}

    for mode, (layer, program) in programs.items():
        memory = program.memory_analysis()
        for name, (x, ids) in inputs.items():
            seconds = seconds_per_run(program, layer, x)
            own_rows = world.call(ep, program, layer, x)[0]
            rows = np.asarray(world.call(ep, tell_all, own_rows).addressable_data(0))
            spare_experts = np.asarray(spares[name].addressable_data(0))  # Of the whole group.
            borrowed = 0 if modes[mode] else int((spare_experts >= 0).sum())
            records.append(
                {
                    "routing": name,
                    "mode": mode,
                    "ms": round(seconds * 1e3, 2),
                    "mib_a_rank": (memory.temp_size_in_bytes + memory.output_size_in_bytes) >> 20,
                    "dropped_percent": round(100 * (1 - int(rows.sum()) / ids.size), 1),
                    "busiest_rank_rows": int(rows.max()),
                    "mean_rows": ids.size // ep.size,
                    "weights_moved_mib": borrowed * 3 * REAL.hidden * REAL.intermediate * 2 >> 20,
                }
            )
    return records


def step(layer: MoE, x: Array) -> Any:
    """It leaves out the sums over ranks of the statistics and of the router's gradient.

    They would need NCCL, which does not run among ranks that share a GPU and a process.
    """
    graph, state = nnx.split(layer)
    router = state.pop("router")

    def call(state: Any, x: Array) -> tuple[Array, Array]:
        whole = nnx.merge(graph, state, nnx.State({"router": router}))
        y, _, details = whole(x, return_details=True)
        return y, details.rank_rows

    y, pull_back, rows = jax.vjp(call, state, x, has_aux=True)
    return rows, pull_back(y)


def rows_by_rank(ids: np.ndarray, ranks: int) -> np.ndarray:
    return np.bincount(ids.ravel() // (REAL.experts // ranks))


def main() -> None:
    # The first two start processes of their own, which need the memory that the others take.
    parts = {"balance": balance, "ranks": ranks, "one_rank": one_rank, "adapters": adapters}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routing", help="an .npz file of ids below 64, [layers, tokens, choices]")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")  # PyTorch needs the rest.
    for name, part in parts.items():
        for figures in part(options.routing) if name in options.parts else ():
            print(json.dumps({"part": name} | figures), flush=True)


if __name__ == "__main__":
    main()
