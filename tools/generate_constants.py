"""Translates ffi/base/constants.h into jax_moe_comm/_base/constants.py, which is checked in.

An install may have no native module, so Python cannot ask the library for these facts.
"""

import pathlib
import re

ROOT = pathlib.Path(__file__).parents[1]
HEADER = ROOT / "ffi" / "base" / "constants.h"
MODULE = ROOT / "jax_moe_comm" / "_base" / "constants.py"

_PREAMBLE = '''\
"""Generated from ffi/base/constants.h, which explains each name. `make format` updates it."""

import enum
'''
_DECLARATION = re.compile(
    r"constexpr \w+ (?P<constant>k\w+) = (?P<value>[^;]+);"
    r"|enum class (?P<enum>\w+)(?: : \w+)? \{(?P<members>[\w\s,]+)\};"
    r"|MOE_HOST_DEVICE (?P<type>\w+) (?P<function>\w+)\((?P<parameters>[^)]*)\) \{"
    r"\s*return (?P<result>[^;]+);\s*\}"
)


def translate(header: str) -> str:
    """Raises ValueError for a declaration that it cannot translate, rather than leave it out."""
    code = re.sub(r"//.*|^#.*|^namespace moe \{|^\}  // namespace.*", "", header, flags=re.M)
    if rest := _DECLARATION.sub("", code).strip():
        raise ValueError(f"cannot translate this part of {HEADER.name}: {rest}")
    constants, definitions = [], []
    for found in _DECLARATION.finditer(code):
        if found["constant"]:
            constants.append(_expression(f"{found['constant']} = {found['value']}") + "\n")
        elif found["enum"]:
            members = enumerate(re.findall(r"\w+", found["members"]))
            body = "".join(f"    {_expression(name)} = {value}\n" for value, name in members)
            definitions.append(f"class {found['enum']}(enum.IntEnum):\n{body}")
        else:
            declared = re.findall(r"(\w+) (\w+)", found["parameters"])
            parameters = ", ".join(f"{name}: {_type(kind)}" for kind, name in declared)
            definitions.append(
                f"def {found['function']}({parameters}) -> {_type(found['type'])}:\n"
                f"    return {_expression(found['result'])}\n"
            )
    return "\n\n".join([f"{_PREAMBLE}\n{''.join(constants)}", *definitions])


def _type(name: str) -> str:
    return "bool" if name == "bool" else "int"


def _expression(code: str) -> str:
    """For integers that are not negative, where both languages divide alike."""
    code = re.sub(r"(.+) \? (.+) : (.+)", r"\2 if \1 else \3", " ".join(code.split()))
    for cpp, python in {"::": ".", "&&": "and", "||": "or", "/": "//"}.items():
        code = code.replace(cpp, python)
    code = re.sub(r"\b0x(\w+)", lambda digits: f"0x{digits[1].upper()}", code)
    return re.sub(r"\bk([A-Z]\w*)", lambda name: re.sub(r"\B(?=[A-Z])", "_", name[1]).upper(), code)


if __name__ == "__main__":
    MODULE.write_text(translate(HEADER.read_text()))
