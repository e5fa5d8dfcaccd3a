"""The report's sections: what each runs, and the records that it makes of the results."""

import dataclasses
import itertools
import json
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

Record = dict[str, Any]

ROOT = pathlib.Path(__file__).parents[1]
# Hidden size, experts and top-k.
SHAPES = {
    "DeepSeek-V3": (7168, 256, 8),
    "Qwen3-Next": (2048, 512, 10),
    "Mixtral": (4096, 8, 2),
    "Nemotron-3": (1024, 512, 22),
    "Qwen3-235B": (4096, 128, 8),
    "Kimi-K2": (7168, 384, 8),
    "GPT-OSS": (2880, 128, 4),
    "Llama-4": (5120, 128, 1),
}
MAIN_SHAPES, OTHER_SHAPES = list(SHAPES)[:4], list(SHAPES)[4:]
FIRST = MAIN_SHAPES[0]
# Hidden size, experts, top-k and inner width.
LAYERS = {
    "Qwen3-30B": (2048, 128, 8, 768),
    "Qwen3-Next": (2048, 512, 10, 512),
    "wide": (7168, 64, 8, 2048),
}
# In GB/s: 80% of NVLink's 450, for a rank that has 16 of an H100's 132 SMs.
LINK_RATE = 44
ADAPTER_RANK = 16
TOKENS = (1, 128, 4096)
ALGORITHMS = ("direct", "low_latency")
LAYOUTS = ("per_rank", "ragged")
# A file of routings holds only ids. These are DeepSeek-V2-Lite's sizes.
ROUTING_HIDDEN, ROUTING_EXPERTS = 2048, 64
TIMEOUT_SECONDS = 120


@dataclasses.dataclass(frozen=True)
class Run:
    """One command line of the kernel benchmark, which prints a record for each size."""

    shape: str
    sizes: Sequence[int]
    options: Sequence[object] = ()
    numbers: Sequence[int] = ()  # Instead of those that SHAPES has.

    def words(self, ranks: int) -> list[object]:
        return [*self.options, ranks, *(self.numbers or SHAPES[self.shape]), *self.sizes]


def measure(program: pathlib.Path, runs: Sequence[Run], ranks: int = 8) -> list[Record]:
    """All runs share one process, so they must agree on the transport and the SMs."""
    words = [word for run in runs for word in ("--and", *run.words(ranks))][1:]
    output = subprocess.check_output(
        [program, *map(str, words)], text=True, timeout=TIMEOUT_SECONDS
    )
    shapes = [run.shape for run in runs for _ in run.sizes]
    lines = zip(shapes, output.splitlines(), strict=True)
    return [{"shape": shape} | json.loads(line) for shape, line in lines]


def _decoding_runs(*options: object) -> list[Run]:
    shapes = {"Qwen3-30B": LAYERS["Qwen3-30B"], FIRST: (*SHAPES[FIRST], 2048)}
    return [
        Run(name, (1, 8, 32), ("--decode", "--layer", inner, *options), numbers)
        for name, (*numbers, inner) in shapes.items()
    ]


def serial_trips(records: Sequence[Record]) -> Record:
    """Each time's slope against the links' delay: how many trips follow one another."""
    delays_us = [record["link_delay_ns"] / 1000 for record in records]
    keys = [f"{layout}{part}" for layout in LAYOUTS for part in ("", "_dispatch", "_combine")]
    slopes = np.polyfit(delays_us, [[r[f"{key}_us"] for key in keys] for r in records], 1)[0]
    return {f"{key}_trips": round(float(s), 1) for key, s in zip(keys, slopes, strict=True)}


def beats_its_links(record: Record) -> bool:
    """By the rows that the placement sends, which the pacer has no part in counting."""
    ranks = record["ranks"]
    rows = record["rows_sent"] / ranks * (ranks - 1) / ranks  # Those to its own rank cross no link.
    least_us = 2 * rows * record["row_bytes"] / record["link_rate"] / 1000
    return min(record[f"{layout}_us"] for layout in LAYOUTS) < least_us


def most_uneven_layer(ids: np.ndarray, experts: int, ranks: int) -> np.ndarray:
    """Of `[layers, tokens, choices]`, the layer whose busiest rank gets the most."""
    owners = ids // -(-experts // ranks)
    return ids[np.argmax([np.bincount(layer.ravel()).max() for layer in owners])]


def stretched(ids: np.ndarray, experts: int, top_k: int) -> np.ndarray:
    """A real routing for a layer with more experts or choices, which keeps its ranks as uneven.

    Further choices are some of the previous token's, and each expert is split into several, both at
    random. A token's first choices would not do, as those tend to be the low ids.
    """
    parts, rng = experts // ROUTING_EXPERTS, np.random.default_rng(0)
    further = rng.permuted(np.roll(ids, 1, axis=0), axis=1)
    ids = np.hstack([ids, further])[:, :top_k].astype(np.int32)
    return ids * parts + rng.integers(0, parts, ids.shape, np.int32)


@dataclasses.dataclass(frozen=True)
class Sections:
    build: pathlib.Path
    delays_build: pathlib.Path  # One with JAX_MOE_COMM_FAULT_INJECTION=ON.
    peer: pathlib.Path | None = None
    routing: pathlib.Path | None = None
    gpus: int = 1

    def by_name(self) -> dict[str, Callable[[], Iterable[Record]]]:
        """The most telling come first, in case the report is cut short."""
        return {
            "node_layers": self._node_layers,
            "layers": lambda: self._layers(8, ("--link-rate", LINK_RATE), self.delays_build),
            "adapters": lambda: self._layers(
                8, ("--link-rate", LINK_RATE, "--adapters", ADAPTER_RANK), self.delays_build
            ),
            "paced_links": self._paced_links,
            "decoding": self._decoding,
            "round_trips": lambda: self._beside_peer(MAIN_SHAPES, 8, TOKENS),
            "wires": self._wires,
            "keep_quantized": lambda: self._each(
                MAIN_SHAPES[:2], TOKENS[1:], "--wire", "fp8", "--keep-quantized"
            ),
            "serial_trips": self._serial_trips,
            "in_jax": lambda: _in_jax().library(SHAPES[FIRST], self.build / "empty_call.so"),
            "other_shapes": self._other_shapes,
            "crossover": self._crossover,
            "rotated": lambda: self._each(MAIN_SHAPES, TOKENS, "--rotate"),
            "routings": self._routings,
            "plain_jax": lambda: _in_jax().baselines(SHAPES[FIRST]),
            "stream": lambda: self._each(MAIN_SHAPES, TOKENS, "--transport", "stream"),
            "sms": self._sms,
            "one_rank": lambda: self._each([FIRST], [1], "--sms", 16, ranks=1),
            "scaling": lambda: self._each(["Qwen3-Next"], (4096, 40_960)),
            "splits": lambda: self._measure([Run(FIRST, [256], ["--splits"], SHAPES[FIRST][:2])]),
        }

    def _ranks(self, wanted: int = 8) -> int:
        """With several GPUs each rank has one, and their number must divide the experts."""
        return wanted if self.gpus == 1 else min(wanted, 1 << self.gpus.bit_length() - 1)

    def _measure(self, runs: Sequence[Run], ranks: int = 8) -> list[Record]:
        """On real links where there are several GPUs. Models of links use `measure` itself."""
        if self.gpus > 1:
            runs = [dataclasses.replace(run, options=("--devices", *run.options)) for run in runs]
        return measure(self.build / "kernel_bench", runs, self._ranks(ranks))

    def _each(
        self, shapes: Sequence[str], sizes: Sequence[int], *options: object, ranks: int = 8
    ) -> list[Record]:
        return self._measure([Run(shape, sizes, options) for shape in shapes], ranks)

    def _node_layers(self) -> Iterator[Record]:
        """What `layers` and `decoding` model."""
        if self.gpus == 1:
            print("node_layers: left out, as there is one GPU", file=sys.stderr)
            return
        yield from self._layers(self._ranks(), ("--devices",), self.build)
        yield from self._measure(_decoding_runs())

    def _layers(
        self, ranks: int, common: tuple[object, ...], build: pathlib.Path
    ) -> Iterator[Record]:
        with tempfile.TemporaryDirectory() as folder:
            runs, routings = [], []
            for shape, (*numbers, inner) in LAYERS.items():
                files: dict[str, tuple[str, ...]] = {"uniform": ()}
                for task, layers in (np.load(self.routing) if self.routing else {}).items():
                    ids = most_uneven_layer(layers, ROUTING_EXPERTS, ranks)
                    stretched(ids, *numbers[1:]).tofile(path := f"{folder}/{shape}-{task}")
                    files[task] = ("--routing", path)
                options = (*common, "--layer", inner)
                runs += [Run(shape, TOKENS[2:], options + file, numbers) for file in files.values()]
                routings += files
            records = measure(build / "kernel_bench", runs, ranks)
        for routing, record in zip(routings, records, strict=True):
            yield {"routing": routing} | record

    def _paced_links(self) -> Iterator[Record]:
        settings = [(rate, "plain") for rate in (LINK_RATE // 2, LINK_RATE, LINK_RATE * 2)]
        settings += [(LINK_RATE, wire) for wire in ("fp8", "nvfp4")]
        runs = [Run(FIRST, TOKENS[2:], ("--link-rate", r, "--wire", w)) for r, w in settings]
        records = measure(self.delays_build / "kernel_bench", runs)
        for (rate, _), measured in zip(settings, records, strict=True):
            record = {"link_rate": rate} | measured
            if beats_its_links(record):
                raise RuntimeError(f"some bytes escaped the pacing: {record}")
            yield record

    def _beside_peer(
        self, shapes: Sequence[str], ranks: int, peer_sizes: Sequence[int]
    ) -> Iterator[Record]:
        ours = self._each(shapes, TOKENS, ranks=ranks)
        for shape in shapes:
            theirs = self._peer_times(Run(shape, peer_sizes), ranks)
            for record in ours:
                if record["shape"] == shape:
                    yield record | theirs.get(record["tokens"], {})

    def _peer_times(self, run: Run, ranks: int) -> dict[int, Record]:
        """By tokens. The peer does not take every shape, and then its failure is the record."""
        if not self.peer or self.gpus > 1:  # It has all ranks on one GPU.
            return {}
        try:
            records = measure(self.peer, [run], ranks)
        except subprocess.CalledProcessError as error:
            return {size: {"peer_exit_status": error.returncode} for size in run.sizes}
        return {r["tokens"]: {key: r[key] for key in r if "sided" in key} for r in records}

    def _other_shapes(self) -> Iterator[Record]:
        for ranks in dict.fromkeys(map(self._ranks, (8, 4, 16))):
            yield from self._beside_peer(OTHER_SHAPES, ranks, TOKENS[:1])

    def _wires(self) -> Iterator[Record]:
        for transport, shapes in {"direct": MAIN_SHAPES[:2], "stream": [FIRST]}.items():
            runs = [
                Run(shape, TOKENS[1:], ("--transport", transport, "--wire", wire))
                for shape in shapes
                for wire in ("plain", "fp8", "nvfp4")
            ]
            yield from self._measure(runs)

    def _serial_trips(self) -> Iterator[Record]:
        # None is zero, since a delay of any length also costs the time to read the clock.
        delays = (1000, 2000, 4000)
        ways = {name: ("--algorithm", name) for name in ALGORITHMS}
        for name, way in (
            ways | {"stream": ("--transport", "stream", "--algorithm", "direct")}
        ).items():
            runs = [Run(FIRST, [1], (*way, "--parts", "--link-delay", ns)) for ns in delays]
            records = measure(self.delays_build / "kernel_bench", runs)
            times = {f"ragged_us_at_{r['link_delay_ns']}_ns": r["ragged_us"] for r in records}
            yield {"shape": FIRST, "tokens": 1, "algorithm": name} | serial_trips(records) | times

    def _decoding(self) -> Iterator[Record]:
        program = self.delays_build / "kernel_bench"
        yield from measure(program, _decoding_runs("--link-delay", 1500))
        # With such narrow experts, the time of reading them does not hide the delay.
        delays_us, numbers = (4, 8, 16), LAYERS["Qwen3-30B"][:3]
        options = [("--decode", "--layer", 8, "--link-delay", 1000 * us) for us in delays_us]
        records = measure(program, [Run("narrow", [1], each, numbers) for each in options])
        slope = np.polyfit(delays_us, [record["layer_us"] for record in records], 1)[0]
        yield {"shape": "narrow", "tokens": 1, "trips": round(float(slope), 1)}

    def _crossover(self) -> Iterator[Record]:
        runs = [
            Run(shape, [tokens], ("--algorithm", algorithm, "--link-delay", ns))
            for shape in MAIN_SHAPES[:3]
            for ns in (0, 1500)
            for tokens in (1, 4, 16, 32, 64)
            for algorithm in ALGORITHMS
        ]
        records = measure(self.delays_build / "kernel_bench", runs)
        for pair in zip(records[::2], records[1::2], strict=True):
            yield {key: pair[0][key] for key in ("shape", "link_delay_ns", "tokens")} | {
                f"{layout}_{record['algorithm']}_us": record[f"{layout}_us"]
                for layout, record in itertools.product(LAYOUTS, pair)
            }

    def _routings(self) -> list[Record]:
        if not self.routing:
            print("routings: left out, as there is no --routing", file=sys.stderr)
            return []
        ranks, runs = self._ranks(), {}
        with tempfile.TemporaryDirectory() as folder, np.load(self.routing) as tasks:
            for index, task in enumerate(tasks):
                ids, path = tasks[task].astype(np.int32), f"{folder}/{index}"
                experts, sizes = int(ids.max()) + 1, (TOKENS[1], ids.shape[1] // ranks)
                most_uneven_layer(ids, experts, ranks).tofile(path)
                numbers = (ROUTING_HIDDEN, experts, ids.shape[2])
                runs[task] = Run(task, sizes, ("--routing", path), numbers)
                runs.setdefault("uniform", Run("uniform", sizes, (), numbers))
            return self._measure(list(runs.values()))

    def _sms(self) -> Iterator[Record]:
        on_one_gpu = {8: (4, 8, 16), 2: (16, 32, 64)}
        for ranks, counts in (on_one_gpu if self.gpus == 1 else {8: (8, 16, 32, 64)}).items():
            for sms in counts:
                yield from self._each([FIRST], TOKENS[2:], "--sms", sms, ranks=ranks)


def _in_jax() -> Any:
    """The other sections need no JAX."""
    sys.path.append(str(ROOT / "tests" / "support"))  # For its rigs.
    import in_jax

    return in_jax
