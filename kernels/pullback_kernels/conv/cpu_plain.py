"""The pixels that one of Winograd's tasks computes as plain sums, listed for the register tile."""

from collections.abc import Iterator

from pullback_kernels.conv.cpu_patches import POINTS, Patch
from pullback_kernels.matmul.cpu_tile import MOST_ROWS
from pullback_kernels.runtime.cpu import simd
from pullback_kernels.runtime.cpu.pointers import Pointer
from pullback_kernels.runtime.cpu.simd import Local, Value, loop, when
from pullback_kernels.window import Pair


class PlainPixels:
    """Each tap lists those for which it meets the image, since padding is skipped and not read."""

    @staticmethod
    def words(most: int) -> int:
        return POINTS + (1 + 2 * POINTS) * (most + MOST_ROWS)

    def __init__(self, scratch: Pointer, most: int, taps: Pair) -> None:
        self.taps, self.pitch = taps, most + MOST_ROWS
        self.count, self.counts, self.all = Local(simd.as_value(0)), scratch, scratch + POINTS
        for tap in loop(0, POINTS):
            self.counts[tap] = 0

    def add(self, source: Patch, target: Patch, down: Value, across: Value) -> None:
        place = target.offset(down, across)
        self.all[self.count.value] = place
        self.count.value += 1
        for i in loop(0, self.taps[0]):
            for j in loop(0, self.taps[1]):
                with when(source.has(down + i, across + j)):
                    tap = i * self.taps[1] + j
                    (in_x, in_y), at = self._lists(tap), self.counts[tap]
                    in_x[at], in_y[at] = source.offset(down + i, across + j), place
                    self.counts[tap] = at + 1

    def pixels(self) -> Iterator[Value]:
        for i in loop(0, self.count.value):
            yield self.all[i]

    def tiles(self, rows: Value) -> Iterator[tuple[Value, Pointer, Pointer]]:
        """A tap, and the offsets of so many pixels in the source and in the target."""
        for tap in loop(0, self.taps[0] * self.taps[1]):
            (in_x, in_y), count = self._lists(tap), self.counts[tap]
            for i in loop(0, count, rows):
                for spare in loop(count, i + rows):  # the last pixel fills up the last tile
                    in_x[spare], in_y[spare] = in_x[count - 1], in_y[count - 1]
                yield tap, in_x + i, in_y + i

    def _lists(self, tap: Value) -> tuple[Pointer, Pointer]:
        in_x = self.all + (1 + 2 * tap) * self.pitch
        return in_x, in_x + self.pitch
