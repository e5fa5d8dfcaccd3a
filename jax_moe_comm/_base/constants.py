"""Generated from ffi/base/constants.h, which explains each name. `make format` updates it."""

import enum

MAX_RANKS = 256
MAX_TOP_K = 32
MAX_EXPERTS = 4096
MAX_FIELDS = 16
KEPT_FP8 = 3
MATMUL_WIDTH_MULTIPLE = 8
FP8_WIDTH_MULTIPLE = 16
CHUNK_COLUMNS = 64
SORT_RUNS = 128
MOST_SMALL_TOKENS = 128
MOST_ROUTER_COLUMNS = 1024
MOST_ROUTER_GROUPS = 32
ROUTER_TOKENS = 8
ROUTER_ROWS = 512
PASS_COUNTERS = 1024
CELLS_BYTES = 8 * 1024 * 1024
LONG_MESSAGE_BYTES = 1792
LONG_CELL_BYTES = 2048
MOST_SMALL_CHOICES = 16 * 1024
MAX_BODY_WORDS = MAX_EXPERTS // 2
ROW_WINDOWS = 32
INNER_WIDTH_THAT_HIDES_SUMS = 1024
FAULTY = -2
SCRATCH_ALIGNMENT = 256
FP8_BLOCK = 128
NVFP4_BLOCK = 16
LARGEST_STAGING_BYTES = 512 * 1024 * 1024


class Transport(enum.IntEnum):
    DIRECT = 0
    STREAM = 1


class LayoutKind(enum.IntEnum):
    RAGGED = 0
    PER_EXPERT = 1
    PER_RANK = 2


class FloatType(enum.IntEnum):
    BFLOAT16 = 0
    FLOAT16 = 1
    FLOAT32 = 2
    FLOAT64 = 3


class Wire(enum.IntEnum):
    PLAIN = 0
    FP8 = 1
    NVFP4 = 2


class DelayPoint(enum.IntEnum):
    BEFORE_WORK = 0
    IN_HANDSHAKE = 1
    AFTER_HANDSHAKE = 2
    BEFORE_BARRIER = 3
    IN_FIFO_STEP = 4
    BEFORE_SIGNAL = 5
    BEFORE_TICKETS = 6
    IN_FLAGGED_STORE = 7
    BEFORE_ARRIVAL = 8
    BEFORE_LENDING = 9
    BEFORE_TILES = 10


class LowLatency(enum.IntEnum):
    BY_SIZE = 0
    NEVER = 1
    WHERE_IT_FITS = 2


class MatmulResult(enum.IntEnum):
    INPUTS = 0
    WEIGHTS = 1
    OUTPUTS = 2


class ActivationKind(enum.IntEnum):
    NONE = 0
    SWIGLU = 1
    CLAMPED_SWIGLU = 2
    SQUARED_RELU = 3
    LIMITED_SWIGLU = 4
    LIMITED_SILU = 5
    GEGLU = 6
    TANH_GEGLU = 7


class MatmulRole(enum.IntEnum):
    GROUP_SIZES = 0
    INPUTS = 1
    WEIGHTS = 2
    OUTPUTS = 3
    INPUT_TOKENS = 4
    OUTPUT_TOKENS = 5
    BIASES = 6
    ACTIVATED = 7
    HIDDEN = 8
    ROW_WEIGHTS = 9
    HIDDEN_GRADIENTS = 10
    DOTS = 11
    TILE_COUNTER = 12
    WEIGHT_SCALES = 13
    INPUT_SCALES = 14
    ACTIVATED_SCALES = 15
    NARROW = 16
    ADAPTERS = 17
    NARROWING = 18


class MatmulKernels(enum.IntEnum):
    FASTEST = 0
    MMA_SYNC = 1
    MMA_SYNC_SMALL = 2


class PassRole(enum.IntEnum):
    ROUTER_INPUTS = 0
    ROUTER = 1
    ROUTER_BIAS = 2
    SELECTION_BIAS = 3
    IS_REAL = 4
    REPLAYED_IDS = 5
    SLOT_EXPERTS = 6
    PARTIAL_LOGITS = 7
    COUNTDOWNS = 8
    LOGITS = 9
    EXPERT_IDS = 10
    SLOT_IDS = 11
    WEIGHTS = 12
    TOKENS = 13
    CODES = 14
    SCALES = 15
    ARRIVED_IDS = 16
    ARRIVED_WEIGHTS = 17
    PAYLOAD = 18
    ARRIVED_PAYLOAD = 19
    GROUP_SIZES = 20
    CHOICE_ROWS = 21
    ROW_CHOICES = 22
    ROW_TOKENS = 23
    ROW_WEIGHTS = 24
    RUN_COUNTS = 25
    COUNTERS = 26
    TERMS = 27
    TERM_WEIGHTS = 28
    SUMS = 29


class RouterScore(enum.IntEnum):
    SOFTMAX = 0
    SIGMOID = 1
    SQRT_SOFTPLUS = 2


class FusedExchange(enum.IntEnum):
    FETCH = 0
    SEND_SUMS = 1
    LENDING = 2


def packed_room(values: int) -> int:
    return (values + FP8_BLOCK - 1) // FP8_BLOCK * (FP8_BLOCK + 16)


def expects_duplicates(top_k: int, layout: int, groups: int, is_collective: bool) -> bool:
    return top_k > 1 and layout != LayoutKind.PER_RANK and (groups > 1 or is_collective)


def stages_sums(has_duplicates: bool, wire: int) -> bool:
    return has_duplicates or wire != Wire.PLAIN


def staging_rows(top_k: int, ranks: int) -> int:
    return top_k if top_k < ranks else ranks


def staged_token_bytes(bytes: int, values: int, wire: int, rows: int) -> int:
    return rows * bytes if wire == Wire.PLAIN else rows * packed_room(values)


def staged_tokens(tokens: int, token_bytes: int) -> int:
    return (tokens - 1) // (tokens * token_bytes // LARGEST_STAGING_BYTES + 1) + 1
