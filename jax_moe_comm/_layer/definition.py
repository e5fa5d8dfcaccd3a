"""Everything about a layer that its computation needs, checked once."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from jax_moe_comm._base import checks
from jax_moe_comm._base.constants import FP8_BLOCK
from jax_moe_comm._layer.local_experts import ExpertFunction, GroupedMatmul
from jax_moe_comm._layer.mesh import MeshAxes
from jax_moe_comm._layer.routed import check_group, checked_options
from jax_moe_comm._matmul import grouped_matmul
from jax_moe_comm._parts import experts, lora, quantization, routers
from jax_moe_comm._parts.experts import ExpertKind, SharedExperts, SwiGLU
from jax_moe_comm._parts.lora import LoRA
from jax_moe_comm._parts.routers import Router
from jax_moe_comm._parts.weights import FSDP, SIZE_NAMES, Weight


@dataclasses.dataclass(frozen=True)
class Definition:
    """The fields are the arguments of `Layer`, but `router` is None for a user's."""

    axes: MeshAxes
    size_items: tuple[tuple[str, int], ...]
    normalize_top_k: bool
    router: Router | None
    experts: ExpertKind | ExpertFunction
    shared_experts: SharedExperts | None
    capacity_factor: float | None
    grouped_matmul: GroupedMatmul | None
    wire: str | None
    chunks: int
    lora: LoRA | None
    quantization: str | None

    @classmethod
    def checked(cls, group: Any, **arguments: Any) -> "Definition":
        check_group("group", group)
        axes = MeshAxes.checked(
            group, arguments["data_axes"], arguments["fsdp_axes"], arguments["tensor_axis"]
        )
        router, kind, shared = (arguments[n] for n in ("router", "experts", "shared_experts"))
        if not isinstance(router, Router) and (isinstance(router, type) or not callable(router)):
            raise TypeError(
                f"router must be a Router(), a module or a function, but got {router!r}"
            )
        if shared is not None and not isinstance(shared, SharedExperts):
            raise TypeError(f"shared_experts must be a SharedExperts or None, but got {shared!r}")
        factor = checked_options(kind, arguments["capacity_factor"], arguments["wire"])
        if not isinstance(arguments["lora"], LoRA | None):
            raise TypeError(f"lora must be a LoRA or None, but got {arguments['lora']!r}")
        sizes = _checked_sizes(group.size, arguments)
        if isinstance(router, Router):
            routers.check_groups(router, sizes["C"], sizes["K"])

        matmul = arguments["grouped_matmul"]
        if matmul is not None and not callable(matmul):
            raise TypeError(f"grouped_matmul must be a function or None, but got {matmul!r}")
        for name in ("tensor_axis", "grouped_matmul", "lora", "quantization"):
            if not isinstance(kind, ExpertKind) and arguments[name] is not None:
                raise ValueError(f"{name} applies to the library's experts, but these are your own")
        if arguments["quantization"] not in (None, "fp8"):
            raise ValueError(
                f"quantization must be None or 'fp8', but got {arguments['quantization']!r}"
            )
        if arguments["quantization"] and matmul:
            raise ValueError("fp8 experts have a matmul of their own, so leave grouped_matmul out")
        if factor is None and matmul is grouped_matmul:
            matmul = None  # The same matmul, but without copying the weights.

        definition = cls(
            axes=axes,
            size_items=tuple(sizes.items()),
            normalize_top_k=checks.boolean("normalize_top_k", arguments["normalize_top_k"]),
            router=router if isinstance(router, Router) else None,
            experts=kind,
            shared_experts=shared,
            capacity_factor=factor,
            grouped_matmul=matmul,
            wire=arguments["wire"],
            chunks=checks.integer("chunks", arguments["chunks"], 1),
            lora=arguments["lora"],
            quantization=arguments["quantization"],
        )
        definition._check_divisible()
        return definition

    @property
    def sizes(self) -> dict[str, int]:
        """By the letters of `Weight.dims`. Only a layer with a plan has "S"."""
        return dict(self.size_items)

    @property
    def top_k(self) -> int:
        return self.sizes["K"]

    @property
    def expert_rows(self) -> str:
        """The letter of the experts' first dimension."""
        return "S" if "S" in self.sizes else "P"

    @property
    def kind(self) -> ExpertKind | None:
        """None for a user's experts."""
        return self.experts if isinstance(self.experts, ExpertKind) else None

    @property
    def is_dropless_and_built_in(self) -> bool:
        """Whether the library's own passes compute the routed experts."""
        return bool(self.kind) and not self.grouped_matmul and self.capacity_factor is None

    @property
    def shared_kind(self) -> ExpertKind:
        return (self.shared_experts and self.shared_experts.kind) or self.kind or SwiGLU()

    @property
    def model_weights(self) -> dict[str, Weight]:
        """Those that a checkpoint has: without adapters, a plan or quantisation."""
        has_latent = "W" in self.sizes
        table = routers.weights_of(self.router) if self.router else {}
        if self.kind:
            table |= experts.routed_weights(self.kind, "W" if has_latent else "H")
        if self.shared_experts:
            table |= experts.shared_weights(self.shared_kind, self.shared_experts)
        if has_latent:
            table["latent_in"] = Weight("HW", (FSDP, None))
            table["latent_out"] = Weight("WH", (None, FSDP))
        for name, weight in table.items():
            dims = weight.dims.replace("E", self.expert_rows)
            table[name] = Weight(dims, weight.roles, weight.is_trained and not self.lora)
        return table

    @property
    def table(self) -> dict[str, Weight]:
        """The layer's own arrays, by name. Those of a user's experts are not among them."""
        table = self.model_weights
        if self.lora:
            table |= lora.adapters_of(table)
        if self.quantization:
            table = quantization.quantized(table)
        if "S" in self.sizes:
            table["slot_experts"] = Weight("S", is_trained=False)
        return table

    def with_slots(self, slots: int) -> "Definition":
        return dataclasses.replace(self, size_items=tuple((self.sizes | {"S": slots}).items()))

    def specs(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """How each of the whole arrays is sharded, a user's experts included."""
        table, axes = self.table, self.axes
        return {
            name: axes.spec(table[name])
            if name in table
            else jax.tree.map(lambda leaf: axes.users_spec(leaf.shape), value)
            for name, value in arrays.items()
        }

    def checked_arrays(self, params: Any, state: Any, are_blocks: bool) -> dict[str, Any]:
        """Both dicts as one. With `are_blocks`, each array is one device's block of the whole."""
        for name, given in {"params": params, "state": state}.items():
            if not isinstance(given, Mapping):
                raise TypeError(f"{name} must be a dict of arrays, but got {type(given).__name__}")
        if both := sorted(params.keys() & state.keys()):
            raise ValueError(f"params and state must not share a name, but both have {both}")
        arrays, table = {**params, **state}, self.table
        others = {name: value for name, value in arrays.items() if name not in table}
        if table.keys() - arrays.keys() or (self.kind and others):
            raise ValueError(
                f"params and state together must have the arrays {list(table)}, but have "
                f"{list(arrays)}"
            )
        own = {name: checks.array(name, arrays[name]) for name in table}
        needed = {name: self.shape(weight, are_blocks) for name, weight in table.items()}
        if any(own[name].shape != needed[name] for name in table):
            raise ValueError(
                f"{_listed(list(table))} must have shapes {list(needed.values())}"
                f"{' on each device' * are_blocks}, but have {[a.shape for a in own.values()]}. "
                "Layers that are stacked must be taken apart by scan or vmap"
            )
        for name in table if self.quantization else ():
            quantization.check_dtype(name, name, own[name].dtype)
        if not self.kind:
            self.check_users_experts(others, are_blocks)
        return own | others

    def check_users_experts(self, arrays: Any, are_blocks: bool) -> None:
        axes, rows = self.axes, self.sizes[self.expert_rows]
        if are_blocks and axes.fsdp:
            raise ValueError(
                "a block does not show along which dimension fsdp_axes split your own experts: "
                "gather them yourself, and name those axes as data_axes"
            )
        if not jax.tree.leaves(arrays):
            raise ValueError("your own experts must have arrays, but there are none")
        rows //= axes.group.size if are_blocks else 1
        for path, leaf in jax.tree.leaves_with_path(arrays):
            name = jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")
            if checks.array(name, leaf).shape[:1] != (rows,):
                raise ValueError(
                    f"every array of experts must have shape [{rows}, ...], a row for each expert, "
                    f"but {name} has shape {leaf.shape}"
                )

    def shape(self, weight: Weight, is_block: bool) -> tuple[int, ...]:
        pairs = zip(weight.shape(self.sizes), self.axes.by_dim(weight), strict=True)
        return tuple(size // (self.axes.size(names) if is_block else 1) for size, names in pairs)

    def _check_divisible(self) -> None:
        for weight in self.table.values():
            by_dim = zip(weight.dims, weight.roles, self.axes.by_dim(weight), strict=False)
            for letter, role, names in by_dim:
                size, devices = self.sizes[letter.upper()], self.axes.size(names)
                is_in_blocks = letter.islower() and devices > 1
                if size % (devices * (FP8_BLOCK if is_in_blocks else 1)):
                    blocks = f"fp8 blocks of {FP8_BLOCK} on each of " * is_in_blocks
                    raise ValueError(
                        f"{SIZE_NAMES[letter.upper()]} must be a multiple of {blocks}the {devices} "
                        f"devices along {role}, but got {size}"
                    )


def _checked_sizes(ranks: int, arguments: Mapping[str, Any]) -> dict[str, int]:
    sizes = {
        "H": checks.integer("hidden_size", arguments["hidden_size"], 1),
        "F": checks.integer("intermediate_size", arguments["intermediate_size"], 1),
        "E": checks.integer("num_experts", arguments["num_experts"], 1, checks.MAX_EXPERTS),
    }
    sizes["P"] = checks.integer(
        SIZE_NAMES["P"], -(-sizes["E"] // ranks) * ranks, 1, checks.MAX_EXPERTS
    )
    router = arguments["router"] if isinstance(arguments["router"], Router) else Router()
    sizes["C"] = sizes["E"] + router.identity_experts
    sizes["K"] = checks.integer("top_k", arguments["top_k"], 1, min(sizes["C"], checks.MAX_TOP_K))
    if router.vocab_size:
        sizes["V"] = router.vocab_size
    if arguments["lora"] is not None:
        sizes["A"] = arguments["lora"].rank
    if arguments["latent_size"] is not None:
        sizes["W"] = checks.integer("latent_size", arguments["latent_size"], 1)
    if arguments["shared_experts"] is not None:
        sizes["I"] = arguments["shared_experts"].intermediate_size
    return sizes


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
