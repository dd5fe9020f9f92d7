"""Every constant that was chosen for speed."""

from normkit._core.backend import Limit

PROGRAMS_A_MULTIPROCESSOR = 2  # as many as its registers hold
TILE_BYTES = 8192
TILES_A_REDUCER = 4  # at least, before a unit is split among programs
LONGEST_WHOLE_ROW = 8192
WIDE_FROM = 1 << 30  # elements; leaves room for the lanes past the end of a tile

FEWEST_JOINED = 1 << 24  # elements; no joint step runs below this, which spares small calls the other tests
JOINT_LIMITS: dict[str, dict[str, Limit]] = {
    "covariance": {"bfloat16": Limit(48 << 20, most_inputs=256)},
    "pooling": dict.fromkeys(("bfloat16", "float16"), Limit(128 << 20)),
    "scaled weights": dict.fromkeys(("float32", "bfloat16", "float16"), Limit(64 << 20)),
    "branch sum": dict.fromkeys(("bfloat16", "float16"), Limit(64 << 20)),
}
