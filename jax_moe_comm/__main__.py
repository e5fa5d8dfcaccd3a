"""`python -m jax_moe_comm doctor`."""

import argparse
import sys

import jax

from jax_moe_comm import _doctor

parser = argparse.ArgumentParser(prog="python -m jax_moe_comm")
doctor = parser.add_subparsers(required=True, dest="command").add_parser(
    "doctor", help=_doctor.__doc__, description=_doctor.__doc__
)
doctor.add_argument(
    "--distributed",
    action="store_true",
    help="call jax.distributed.initialize() first, to check all processes of a cluster job",
)
if parser.parse_args().distributed:
    jax.distributed.initialize()
sys.exit(0 if _doctor.examine() else 1)
