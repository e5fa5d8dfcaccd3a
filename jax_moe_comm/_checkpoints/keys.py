"""The terms in which a model type's row says how the layer's arguments follow from its config.

A term is a constant, or what one of these functions returns. Where a function takes several keys,
they are synonyms, and the first that the config has is the one that transformers obeys. A key with
no default must be present.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax_moe_comm._base import checks
from jax_moe_comm._checkpoints.config import Config
from jax_moe_comm._parts.experts import SharedExperts

Term = Callable[[Config], Any]

_ABSENT: Any = object()


def evaluate(term: Any, config: Config) -> Any:
    return term(config) if callable(term) else term


def integer(*keys: str, low: int = 1, absent: Any = _ABSENT, null: Any = _ABSENT) -> Term:
    return _checked(keys, lambda label, value: checks.integer(label, value, low), absent, null)


def count(*keys: str) -> Term:
    return integer(*keys, low=0, null=0)


def number(*keys: str, absent: Any = _ABSENT, null: Any = _ABSENT) -> Term:
    return _checked(keys, checks.positive_number, absent, null)


def limit(*keys: str) -> Term:
    """None, for no limit, unless the config has a number other than 0."""

    def check(label: str, value: Any) -> float | None:
        return None if value == 0 else checks.positive_number(label, value)

    return _checked(keys, check, absent=None, null=None)


def flag(*keys: str, absent: bool) -> Term:
    """transformers takes a null for False, and an absent key for the model's default."""

    def check(label: str, value: Any) -> bool:
        if value not in (True, False):
            raise TypeError(f"{label} must be true or false, but got {value!r}")
        return bool(value)

    return _checked(keys, check, absent, null=False)


def choice(key: str, cases: Mapping[Any, Any], absent: Any) -> Term:
    """The term for the key's value. A null is an absent key, unless it is one of the cases."""

    def read(config: Config) -> Any:
        value = config.get(key, _ABSENT)
        if value in list(cases):
            return evaluate(cases[value], config)
        if value in (None, _ABSENT):
            return evaluate(absent, config)
        built = f"only {' or '.join(map(repr, cases))} is built" if cases else "that is not built"
        raise ValueError(f"{config.file} has {key}={value!r}, but {built}")

    return read


def only(allowed: Mapping[str, Sequence[Any]], term: Any) -> Term:
    """The term, if each of these keys is absent, null or one of its allowed values."""
    for key, values in allowed.items():
        term = choice(key, dict.fromkeys(values, term), absent=term)
    return term


def if_fp8(term: Any, otherwise: Any) -> Term:
    def read(config: Config) -> Any:
        is_fp8 = config.quantization.get("quant_method") == "fp8"
        return evaluate(term if is_fp8 else otherwise, config)

    return read


def in_first_layers(layers: Term, term: Any, otherwise: Any) -> Term:
    return lambda config: evaluate(term if config.layer < layers(config) else otherwise, config)


def product(factor: Term, size: Term) -> Term:
    """Where the factor is 0, the size may be absent."""
    return lambda config: (value := factor(config)) and value * size(config)


def if_zero(size: Term, term: Any, otherwise: Any) -> Term:
    return lambda config: evaluate(otherwise if size(config) else term, config)


def part(kind: Callable[..., Any], /, **arguments: Any) -> Term:
    """A router or a kind of experts, with a term for each of its arguments."""
    return lambda config: kind(**{name: evaluate(term, config) for name, term in arguments.items()})


def shared(width: Term, **arguments: Any) -> Term:
    """A width of 0 means no shared experts."""
    experts = part(SharedExperts, intermediate_size=width, **arguments)
    return lambda config: experts(config) if width(config) else None


def _checked(keys: Sequence[str], check: Callable[[str, Any], Any], absent: Any, null: Any) -> Term:
    def read(config: Config) -> Any:
        values = {key: config.get(key, _ABSENT) for key in keys}
        for key, value in values.items():
            if value not in (None, _ABSENT):
                return check(f"{key} in {config.file}", value)
        if (term := null if None in values.values() else absent) is _ABSENT:
            raise ValueError(f"{config.file} has no {' or '.join(keys)}")
        return evaluate(term, config)

    return read
