"""The rules of ffi/ that no compiler checks. None of it needs a GPU."""

import re
import runpy

import pytest

import rigs

FFI = rigs.ROOT / "ffi"
LAYERS = ["base", "comm", "sched", "route", "rows", "mma", "algos", "runtime", "xla"]
SOURCES = {path.relative_to(FFI): path.read_text() for path in FFI.rglob("*.*")}
GENERATOR = runpy.run_path(str(rigs.ROOT / "tools" / "generate_constants.py"))


def test_each_layer_includes_only_those_before_it():
    assert {path.parts[0] for path in SOURCES} == set(LAYERS)
    for path, text in SOURCES.items():
        included = set(re.findall(r'#include "(\w+)/', text))
        assert included <= set(LAYERS[: LAYERS.index(path.parts[0]) + 1]), path


def test_only_comm_orders_memory_between_blocks():
    ordering = re.compile(
        r"\b(load|store)_(relaxed|acquire|release)|fence_(sc|release|proxy)|memory_order"
        r"|__threadfence|\.(relaxed|acquire|release|volatile)\."
    )
    within_a_block = "fence_proxy_async(ptx::space_shared)"
    texts = {path: text.replace(within_a_block, "") for path, text in SOURCES.items()}
    layers = {path.parts[0] for path, text in texts.items() if ordering.search(text)}
    assert layers == {"comm"}


def test_the_generated_constants_are_current():
    translated = GENERATOR["translate"](GENERATOR["HEADER"].read_text())
    assert GENERATOR["MODULE"].read_text() == translated, "run `make format`"


def test_a_declaration_that_cannot_be_translated_is_not_left_out():
    with pytest.raises(ValueError, match="kSecond = 5"):
        GENERATOR["translate"]("constexpr int kOne = 1;\nenum class A { kFirst, kSecond = 5 };")
