"""Every constant that was chosen for speed."""

from normkit._backends.cpu.machine import AVX, AVX512, LANES
from normkit._core.backend import Limit

# In bytes.
STREAMED_FROM = 4 << 20  # such an output would not stay in cache anyway
SMALL_TILE = 16 << 10  # what to gather when one statistic is smaller
CACHED_TILE = 512 << 10  # stays in the second-level cache between its two passes
LARGEST_TILE = 8 << 20  # larger statistics are cut
PIECE = 2 << 20
CONTIGUOUS = 8 << 10  # shorter stretches of memory are slow to fetch
LONG_RUN = 1 << 10  # pays to stream, though its ends cannot be
SCRATCH_STATISTICS = 32 << 10  # smaller ones that nobody keeps lie in the work area
AHEAD = 4 << 10  # how far to prefetch

# In elements.
THREADED_FROM = 1 << 15  # below this, waking threads costs more than they save
STRIP_COLUMNS = 512  # so that the coefficients stay in the first-level cache
WIDEST_ROW = 1 << 14  # of columns; wider ones are always cut into strips
WIDEST_SAMPLE_ROW = 1 << 12  # the same, for samples that have few rows and statistics of their own
LONG_ROW = 1 << 15  # longer rows are cut
ROW_PIECE = 2048
SHORT_RUN = 64  # a group of shorter ones may be taken as one row
RUN_AS_COLUMNS = 64  # the longest run that is taken as columns, but for the two kinds below, which gain less
WHOLE_RUN_AS_COLUMNS = 0 if AVX512 else 32  # a run of whole vectors
APPLIED_RUN_AS_COLUMNS = 64 if AVX512 else 32  # running statistics applied to more than 16 bits
COLUMNS_FOR_A_ROW = 2 if AVX512 else 4  # how many elements of a run each row pays for
# Of a module's input. Below this, inference would spend more in Python than it saves.
INFERENCE_FROM = {"block": 1 << 18, "foreign norm": 1 << 16}

# Rows for each worker, from which the workers share out whole rows of columns.
ROWS_TO_REDUCE = 128
ROWS_TO_APPLY = 16  # running statistics

# How much is summed in float32, before the sums move to float64.
STRETCH = 32 * LANES  # elements of a run or a row
BAND = 16  # lines of columns
ROW_BAND = 64  # rows, for the gradients of gamma and beta

SPINS = 1 << 13  # a thread's turns of waiting before it sleeps: about 0.2 ms

FEWEST_JOINED = 1 << 19  # elements; no joint step runs below this, which spares small calls the other tests
JOINT_LIMITS: dict[str, dict[str, Limit]] = {
    "covariance": {
        **(
            {
                "float32": Limit(
                    8 << 20, most_inputs=64 if AVX512 else 24, least_bytes_first=16 << 20 if AVX512 else None
                )
            }
            if AVX
            else {}
        ),
        **({"bfloat16": Limit(16 << 20, most_inputs=16, least_bytes_first=16 << 20)} if AVX512 else {}),
    },
    "pooling": dict.fromkeys(("float32", "bfloat16"), Limit(3 << 20, least_bytes_first=3 << 20)),
    "scaled weights": dict.fromkeys(("float32", "bfloat16"), Limit(6 << 20)),
    "branch sum": {},
}
