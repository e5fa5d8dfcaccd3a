import contextlib
import importlib.util
import math
import os
import tempfile
import zlib

import hypothesis
import jax
import pytest

from jax_moe_comm._base.constants import LowLatency
from jax_moe_comm._runtime import native

import rigs
from rigs import hardware
from rigs.pool import Pool, RemotePool, serve

# Only the rigs' workers may open a GPU.
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", rigs.RANKS)

# JAX's own tests and many of its users forbid implicit promotion, so the suite does too. The rigs'
# workers inherit the variables.
for option, value in {
    "jax_numpy_rank_promotion": "raise",
    "jax_numpy_dtype_promotion": "strict",
}.items():
    os.environ[option.upper()] = value
    jax.config.update(option, value)

# Each example compiles a program, so there are few of them and no shrinking.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

NATIVE_RIGS = [
    "processes-direct",
    "processes-stream",
    "processes-nvshmem",
    "threads-direct",
    "threads-stream",
]
XLA_RIGS = ["cpu-xla", "hosts-xla", "processes-xla"]
MULTI_GPU_RIGS = ["gpus-direct", "gpus-stream", "gpus-xla", "slurm-direct", "slurm-stream"]
# Two-level routing, with domains of so many ranks. On GPUs, NCCL joins the domains.
DOMAIN_RIGS = ["hosts-by4-xla", "cpu-by2-xla", "processes-by4-direct", "processes-by2-direct"]
# The rigs whose tests run side by side, since the GPU has no room for the crews of all at once.
WAVES = [
    ["processes-nvshmem", "threads-direct"],
    ["processes-direct", "processes-stream", "threads-stream"],
]
DOMAIN_FILES = ["test_domains", "test_borrowing"]
LONG_FILES = ["test_load", "test_nnx_dropless", "test_models", "test_sanitizers"]


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu",
        action="store_true",
        default=os.environ.get("JAX_MOE_COMM_REQUIRE_GPU", "0") != "0",
        help="fail the GPU tests instead of skipping them when there is no GPU",
    )
    parser.addoption(
        "--all-on-domains",
        action="store_true",
        help="run the whole suite on the rigs with several domains, and not only their own tests",
    )
    parser.addoption(
        "--gpu-memory",
        type=float,
        metavar="GIB",
        help="how much of a GPU's memory the rigs may take (default: seven tenths)",
    )


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        rigs.gpu_pool = RemotePool(config.workerinput["pool"])
    else:
        rigs.gpu_pool = Pool(config.getoption("--gpu-memory"))
        try:
            rigs.gpu_count()
        except RuntimeError as error:
            raise pytest.UsageError(str(error)) from error
        programs = tempfile.TemporaryDirectory(prefix="programs-")
        config.add_cleanup(programs.cleanup)
        os.environ["RIGS_PROGRAMS"] = programs.name  # For rigs/compile_once.py.
        config.option.maxschedchunk = 1  # pytest-xdist then keeps to the order of the tests.
    config.add_cleanup(rigs.gpu_pool.close)


def pytest_terminal_summary(terminalreporter):
    passed = terminalreporter.stats.get("passed", [])
    names = {value for report in passed for key, value in report.user_properties if key == "rig"}
    terminalreporter.write_line(hardware.summary(names, rigs.gpu_count()))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """More tests at a time would only wait for the GPU's memory."""
    return min(os.cpu_count(), 12)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["pool"] = serve(rigs.gpu_pool)


def pytest_generate_tests(metafunc):
    if "rig" not in metafunc.fixturenames:
        return
    names, is_for_domains = NATIVE_RIGS, metafunc.definition.path.stem in DOMAIN_FILES
    if metafunc.definition.path.parent.name != "gpu":
        names = [*XLA_RIGS, *names, *(MULTI_GPU_RIGS if rigs.gpu_count() > 1 else [])]
        if metafunc.config.getoption("--all-on-domains") or is_for_domains:
            names = [*names, *DOMAIN_RIGS]
    if marker := metafunc.definition.get_closest_marker("rigs"):
        names = [name for name in names if any(part in name for part in marker.args)]
    if metafunc.definition.get_closest_marker("any_rig") and rigs.gpu_count() > 1:
        transports = {name.rpartition("-")[2] for name in names if name in NATIVE_RIGS}
        others = [name for name in [*NATIVE_RIGS, *MULTI_GPU_RIGS] if name not in names]
        names = [
            *names,
            *(
                name
                for name in others
                if name.rpartition("-")[2] in transports and not name.startswith("threads")
            ),
        ]
    if metafunc.definition.get_closest_marker("overlap"):
        names = [
            *names,
            f"{'threads' if 'threads-direct' in names else 'processes'}-direct-overlap",
        ]
    metafunc.parametrize("rig", names, indirect=True)


def _rig_name(item):
    return item.callspec.params["rig"] if "rig" in item.fixturenames else ""


def _needs_gpu(item):
    kind = _rig_name(item).partition("-")[0]
    return "gpu" in item.fixturenames or kind in ("processes", "threads", "gpus", "slurm")


def _tests_at_a_time(item):
    if item.get_closest_marker("alone"):
        return 1
    return 6 if item.get_closest_marker("timed") else math.inf


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Orders the GPU tests so that few crews are started, and the cores stay busy to the end."""

    def place(item):
        if not _needs_gpu(item):
            return (1,)
        name = _rig_name(item).removesuffix("-overlap")
        wave = next((1 + i for i, names in enumerate(WAVES) if name in names), 1 + len(WAVES))
        if not name or "own_rig" in item.fixturenames or item.get_closest_marker("timed"):
            wave = 0
        is_long = hypothesis.is_hypothesis_test(item.function) or item.path.stem in LONG_FILES
        # Neighbours in a file tend to want crews of one size. Those with no rig may share fixtures.
        shuffled = zlib.crc32(item.nodeid.encode()) if name else 0
        return 0, -_tests_at_a_time(item), wave, not is_long, shuffled

    if rigs.gpu_count():
        items.sort(key=place)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    if _needs_gpu(item):
        rigs.gpu_pool.begin_test(_tests_at_a_time(item))
    try:
        return (yield)
    finally:
        rigs.gpu_pool.end_test()


def _lacking(config, reason):
    (pytest.fail if config.getoption("--require-gpu") else pytest.skip)(reason)


def _need_gpu(config):
    if rigs.gpu_count() == 0:
        _lacking(config, "JAX finds no CUDA GPU")


@pytest.fixture
def gpu(request):
    _need_gpu(request.config)


@pytest.fixture
def rig(request):
    request.node.user_properties.append(("rig", request.param))
    kind, *domains, transport = request.param.removesuffix("-overlap").split("-")
    if kind not in ("cpu", "hosts"):
        _need_gpu(request.config)
    if transport == "nvshmem" and not importlib.util.find_spec("_jax_moe_comm_nvshmem"):
        _lacking(request.config, "this install has no NVSHMEM kernels")
    domain_size = int(domains[0].removeprefix("by")) if domains else None
    options = {"domain_size": domain_size, "shared": True, "hides_other_gpus": kind == "slurm"}
    rig = rigs.Rig("processes" if kind == "slurm" else kind, transport, **options)
    rig.overlap = request.param.endswith("-overlap")
    # Most tests have batches near the size at which a transport changes its algorithm, so each
    # algorithm has rigs that take it wherever they can.
    if request.param in ("processes-direct", "processes-by4-direct") or transport == "stream":
        rig.low_latency = LowLatency.NEVER
    elif request.param == "threads-direct":
        rig.low_latency = LowLatency.WHERE_IT_FITS
    return rig


@pytest.fixture
def delays(request, rig):
    """For tests that delay warps, which takes hooks that a default build leaves out."""
    if not native.library().has_delay_hooks:
        _lacking(request.config, "this install was built without JAX_MOE_COMM_FAULT_INJECTION=ON")


@pytest.fixture
def own_rig(rig):
    """Makes rigs like `rig` with other settings, or for jobs that leave them unfit for more."""
    with contextlib.ExitStack() as stack:

        def make(*options, **settings):
            own = rigs.Rig(
                rig.kind,
                rig.transport,
                *options,
                **{"hides_other_gpus": rig.hides_other_gpus} | settings,
            )
            own.overlap = rig.overlap
            return stack.enter_context(contextlib.closing(own))

        yield make
