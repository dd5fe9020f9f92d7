"""Max pooling of a norm's input, channels last. A choice is the winner's place in its window."""

from normkit._backends.cpu.compiler import piece
from normkit._backends.cpu.kernels.call import Call, Record
from normkit._backends.cpu.kernels.memory import filled, finish_streaming, load, prefetch, store, stream
from normkit._backends.cpu.kernels.simd import fma, where
from normkit._backends.cpu.machine import LANES

CHOICE_DTYPE = "bfloat16"  # the narrowest type that loads as a vector of numbers

RECORD = Record(
    {
        **dict.fromkeys(("x", "out", "pooled"), "dtype"),
        "choices": CHOICE_DTYPE,
        "table": "real",  # rows of `channels`: gamma's sign; or dx's centre, slope and intercept
    },
    (),
    (
        *("images", "height", "width", "channels", "pooled_height", "pooled_width", "size", "stride", "padding"),
        *("workers", "streams"),
    ),
)


@piece
def _share(call: Call, lines: int, worker: int) -> tuple[int, int]:
    return lines * worker // call.workers, lines * (worker + 1) // call.workers


def choose(call: Call, steps: int, worker: int) -> None:
    """The element of each window that the norm will make largest; the first of equals."""
    first, end = _share(call, call.images * call.pooled_height, worker)
    for line in range(first, end):
        image, top = line // call.pooled_height, line % call.pooled_height * call.stride - call.padding
        for place in range(call.pooled_width):
            left = place * call.stride - call.padding
            for channel in range(0, call.channels, LANES):
                count = min(call.channels - channel, LANES)
                sign = load(call.table, channel, count)
                best = winner = filled(call.x, 0.0)
                choice = filled(call.choices, -1.0)
                for row in range(max(top, 0), min(top + call.size, call.height)):
                    for column in range(max(left, 0), min(left + call.size, call.width)):
                        index = ((image * call.height + row) * call.width + column) * call.channels + channel
                        prefetch(call.x, index + 16 * call.channels)
                        value = load(call.x, index, count)
                        wins = (value * sign > best) | (choice < 0.0)
                        best, winner = where(wins, value * sign, best), where(wins, value, winner)
                        choice = where(wins, (row - top) * call.size + column - left, choice)
                index = (line * call.pooled_width + place) * call.channels + channel
                store(call.pooled, index, count, winner)
                store(call.choices, index, count, choice)


@piece
def _windows(call: Call, place: int, most: int) -> tuple[int, int]:
    """The range of windows, along one axis, that hold a place."""
    padded = place + call.padding
    return max(padded - call.size + call.stride, 0) // call.stride, min(padded // call.stride + 1, most)


def spread(call: Call, steps: int, worker: int) -> None:
    """dx = the gradients of the windows that an element won + (x - centre) * slope + intercept."""
    first, end = _share(call, call.images * call.height, worker)
    for line in range(first, end):
        image, row = line // call.height, line % call.height
        top, bottom = _windows(call, row, call.pooled_height)
        for column in range(call.width):
            left, right = _windows(call, column, call.pooled_width)
            for channel in range(0, call.channels, LANES):
                count, own = min(call.channels - channel, LANES), (line * call.width + column) * call.channels + channel
                prefetch(call.x, own + 16 * call.channels)
                centred = load(call.x, own, count) - load(call.table, channel, count)
                slope = load(call.table, call.channels + channel, count)
                dx = fma(centred, slope, load(call.table, 2 * call.channels + channel, count))
                for down in range(top, bottom):
                    for across in range(left, right):
                        index = ((image * call.pooled_height + down) * call.pooled_width + across) * call.channels
                        place = (row + call.padding - down * call.stride) * call.size
                        place += column + call.padding - across * call.stride
                        won = load(call.choices, index + channel, count) == place
                        dx += where(won, load(call.pooled, index + channel, count), 0.0)
                stream(call.out, own, count, dx, call.streams != 0)
    finish_streaming()
