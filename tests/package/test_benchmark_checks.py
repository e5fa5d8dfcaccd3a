"""A benchmark must not report the time of a wrong round trip, or derive wrong figures."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import jax_moe_comm as moe

import rigs
from cases import by_rank


@pytest.fixture(autouse=True)
def benchmarks_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(rigs.ROOT / "benchmarks")


def test_serial_trips_are_the_slope_against_the_delay():
    import sections

    trips = {"": 5, "_dispatch": 3, "_combine": 2}
    trips = {layout + part: n for layout in sections.LAYOUTS for part, n in trips.items()}
    records = [
        {"link_delay_ns": ns} | {f"{key}_us": 11 + n * ns / 1000 for key, n in trips.items()}
        for ns in (1000, 2000, 4000)
    ]
    assert sections.serial_trips(records) == {f"{key}_trips": n for key, n in trips.items()}


@pytest.mark.parametrize("passes", ["forward", "both"])
def test_the_check_of_per_rank(passes):
    import in_jax

    mesh = Mesh(jax.devices()[:2], ("ep",))
    ep = moe.Group(mesh, "ep")

    def layer(x, ids, weights):
        return ep.combine(*ep.dispatch(x, ids, num_experts=8, layout=moe.PerRank()))

    arguments = jax.device_put(
        in_jax._draw(2, 16, (32, 8, 2)), jax.NamedSharding(mesh, jax.P("ep"))
    )
    result = jax.jit(by_rank(in_jax._repeated(layer, passes, 1), mesh))(*arguments)[0]
    in_jax._check_per_rank(result, arguments, passes, experts_per_rank=4)
    right = np.asarray(result)
    for wrong in (right + right, np.roll(right, 1, 1), np.full_like(right, np.inf)):
        with pytest.raises(RuntimeError, match="wrong tokens"):
            in_jax._check_per_rank(jax.device_put(wrong), arguments, passes, experts_per_rank=4)


def test_a_round_trip_may_not_beat_its_links():
    import sections

    # Each of 2 ranks sends the other 1000 rows of 4400 bytes, which take 100 us each way.
    record = {"rows_sent": 4000, "ranks": 2, "row_bytes": 4400, "link_rate": 44, "ragged_us": 230}
    assert not sections.beats_its_links(record | {"per_rank_us": 201})
    assert sections.beats_its_links(record | {"per_rank_us": 199})


@pytest.mark.parametrize(("gpus", "ranks"), [(1, 8), (3, 2), (8, 8)])
def test_a_report_uses_the_gpus_that_it_names(gpus, ranks, monkeypatch):
    import report
    import sections

    def measure(program, runs, ranks=8):
        return [
            {"ranks": ranks, "gpus": ranks if "--devices" in run.options else 1} for run in runs
        ]

    monkeypatch.setattr(sections, "measure", measure)
    by_name = sections.Sections(rigs.ROOT, rigs.ROOT, gpus=gpus).by_name()
    results = {name: list(by_name[name]()) for name in ("node_layers", "layers", "stream")}
    assert {record["ranks"] for record in results["stream"] + results["node_layers"]} == {ranks}
    assert bool(results["node_layers"]) == (gpus > 1)
    results["gpus"] = ["H100"] * gpus
    assert report.heading(results, ["layers"]) == "1 x H100"
    assert report.heading(results, ["layers", "stream"]) == f"{min(gpus, ranks)} x H100"


def test_a_stretched_routing_is_as_uneven_as_the_real_one():
    import sections

    ids = np.sort(np.random.default_rng(0).choice(64, (4000, 6), p=np.arange(64) / 2016))
    shares = [
        np.bincount(own.ravel() * 4 // experts) / own.size
        for own, experts in [(ids, 64), (sections.stretched(ids, 256, 8), 256)]
    ]
    np.testing.assert_allclose(*shares, atol=0.005)
