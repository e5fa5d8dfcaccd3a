"""`python -m jax_moe_comm doctor`."""

import argparse
import functools
import pathlib
import sys

import jax

from jax_moe_comm._doctor import diagnosis
from jax_moe_comm._doctor.report import write_report

_REPORTED_TOKENS = [1, 128, 4096]


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, but got {text!r}")
    return int(text)


parser = argparse.ArgumentParser(prog="python -m jax_moe_comm")
doctor = parser.add_subparsers(required=True, dest="command").add_parser(
    "doctor", help=diagnosis.__doc__, description=diagnosis.__doc__
)
doctor.add_argument(
    "--distributed",
    action="store_true",
    help="call jax.distributed.initialize() first, to check all processes of a cluster job",
)
doctor.add_argument(
    "--domain-size",
    type=_positive,
    metavar="RANKS",
    help="take each run of so many ranks for a domain, whatever their hosts",
)
doctor.add_argument(
    "--report",
    type=pathlib.Path,
    metavar="FILE",
    help="also time every transport and the fused experts, and have process 0 write this file",
)
doctor.add_argument(
    "--tokens",
    type=_positive,
    nargs="+",
    help=f"the tokens a rank to time with (default with --report: {_REPORTED_TOKENS})",
)
options = parser.parse_args()
if options.distributed:
    jax.distributed.initialize()
tokens = options.tokens or (_REPORTED_TOKENS if options.report else [])
examine = functools.partial(diagnosis.examine, options.domain_size, tokens)
if options.report:
    process = jax.process_index() if jax.distributed.is_initialized() else 0
    examine = functools.partial(write_report, options.report, process, examine)
sys.exit(0 if examine() else 1)
