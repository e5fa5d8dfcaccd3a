"""Runs the benchmarks, and writes results.json, results.md and pictures."""

import argparse
import collections
import ctypes
import json
import pathlib
import sys
import time
import traceback
from collections.abc import Iterable
from typing import Any

from sections import ROOT, TOKENS, Record, Sections

BARS = {
    "ragged_us": "jax_moe_comm: Ragged, ordered and weighted",
    "per_rank_us": "jax_moe_comm: PerRank, neither",
    "one_sided_us": "TensorRT-LLM one-sided, neither",
    "one_sided_staged_us": "the same, staged",
}


def plot_round_trips(records: list[Record], path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    bars = {key: label for key, label in BARS.items() if key in records[0]}
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    for axes, tokens in zip(figure.subplots(1, len(TOKENS)), TOKENS, strict=True):
        own = [record for record in records if record["tokens"] == tokens]
        for index, (key, label) in enumerate(bars.items()):
            places = [place + (index - len(bars) / 2 + 0.5) / 5 for place in range(len(own))]
            axes.bar(places, [record.get(key, 0) for record in own], 0.2, label=label)
        axes.set_xticks(range(len(own)), [record["shape"] for record in own], rotation=20)
        axes.set(title=f"tokens a rank: {tokens}", ylabel="round trip with no zero padding, µs")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(bars))
    figure.savefig(path, dpi=80)


def plot_layers(records: list[Record], path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    ways = {"in_turn_us": "in turn", "layer_us": "fused", "matmuls_us": "the matmuls alone"}
    shapes = list(dict.fromkeys(record["shape"] for record in records))
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    for axes, shape in zip(figure.subplots(1, len(shapes)), shapes, strict=True):
        own = [record for record in records if record["shape"] == shape]
        for index, (key, label) in enumerate(ways.items()):
            places = [place + (index - 1) / 4 for place in range(len(own))]
            axes.bar(places, [record[key] / 1000 for record in own], 0.25, label=label)
        axes.set_xticks(range(len(own)), [record["routing"] for record in own])
        title = "{experts} experts of {hidden} x {inner}, top-{top_k}".format(**own[0])
        axes.set(title=title, xlabel="routing", ylabel="training step on a modelled node, ms")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(ways))
    figure.savefig(path, dpi=80)


def visible_gpus() -> list[str]:
    """Their names. Unlike nvidia-smi, the driver heeds CUDA_VISIBLE_DEVICES."""
    cuda, name, names = ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(256), []
    if status := cuda.cuInit(0):
        sys.exit(f"the CUDA driver did not start: error {status}")
    while cuda.cuDeviceGetName(name, len(name), len(names)) == 0:
        names.append(name.value.decode())
    return names


def heading(results: dict[str, Any], sections: Iterable[str]) -> str:
    """Names the GPUs that these sections used, which are the first of those that are visible."""
    used = max((record.get("gpus", 1) for name in sections for record in results[name]), default=1)
    names = collections.Counter(results["gpus"][:used])
    return " and ".join(f"{count} x {name}" for name, count in names.items())


def render(folder: pathlib.Path) -> None:
    from tabulate import tabulate

    results = json.loads((folder / "results.json").read_text())
    text = f"# Results on {heading(results, results['seconds'])}\n"
    for name in results["seconds"]:
        table = tabulate(results[name], headers="keys", tablefmt="github")
        text += f"\n## {name}, on {heading(results, [name])}\n\n{table}\n"
        if name in results["failed"]:
            text += "\nThis section failed before its end.\n"
    (folder / "results.md").write_text(text)
    for name, plot in {"layers": plot_layers, "round_trips": plot_round_trips}.items():
        if results.get(name):
            plot(results[name], folder / f"{name.replace('_', '-')}.png")


def run(sections: Sections, names: list[str], gpus: list[str], folder: pathlib.Path) -> list[str]:
    """Saves the results after each record, and returns the sections that failed."""
    results: dict[str, Any] = {"gpus": gpus, "seconds": {}, "failed": []}
    folder.mkdir(parents=True, exist_ok=True)

    def save(name: str, start: float) -> None:
        results["seconds"][name] = round(time.monotonic() - start, 1)
        (folder / "results.json").write_text(json.dumps(results, indent=1))

    for name in names:
        results[name], start = [], time.monotonic()
        try:
            for record in sections.by_name()[name]():
                print(json.dumps(record), flush=True)
                results[name].append(record)
                save(name, start)
        except Exception:  # The other sections are still worth their time.
            traceback.print_exc()
            results["failed"].append(name)
        save(name, start)
    return results["failed"]


def main() -> None:
    names = list(Sections(ROOT, ROOT).by_name())
    parser = argparse.ArgumentParser(description=__doc__)

    def add_path(option: str, meaning: str, default: str | None = None) -> None:
        parser.add_argument(
            option,
            type=lambda text: pathlib.Path(text).resolve(),
            default=default and ROOT / "build" / default,
            help=meaning,
        )

    add_path("--build", "where `make bench` put the programs", "bench")
    add_path("--delays-build", "a build with JAX_MOE_COMM_FAULT_INJECTION=ON", "bench-delays")
    add_path("--out", "the folder for the results", "results")
    add_path("--peer", "a program that takes kernel_bench's numbers and times TensorRT-LLM")
    add_path("--routing", "an .npz file of expert ids, each array [layers, tokens, choices]")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    steps = parser.add_mutually_exclusive_group()
    steps.add_argument("--json-only", action="store_true", help="write no tables and no plot")
    steps.add_argument("--from-json", action="store_true", help="write them, and run nothing")
    given = parser.parse_args()
    failed = []
    if not given.from_json:
        gpus = visible_gpus()
        sections = Sections(given.build, given.delays_build, given.peer, given.routing, len(gpus))
        failed = run(sections, given.only, gpus, given.out)
    if not given.json_only:
        render(given.out)
    if failed:
        sys.exit(f"these sections failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
