"""A call's speed under the two limits of its device, as a chart for the terminal."""

import math
from dataclasses import dataclass

COLUMNS_PER_DECADE = 12
ROWS_PER_DECADE = 3


@dataclass(frozen=True)
class Roofline:
    # The call.
    flops: float
    least_bytes: int
    seconds: float
    # The device, for each second.
    peak_flops: float
    peak_bytes: float

    @property
    def intensity(self) -> float:
        return self.flops / self.least_bytes

    @property
    def rate(self) -> float:
        return self.flops / self.seconds

    def roof(self, intensity: float) -> float:
        return min(self.peak_flops, intensity * self.peak_bytes)

    def verdict(self) -> str:
        roof = self.roof(self.intensity)
        limit = "arithmetic" if roof == self.peak_flops else "memory"
        return (
            f"{self.seconds * 1e6:,.1f} µs: {self.rate / 1e12:.3g} TFLOP/s and "
            f"{self.least_bytes / self.seconds / 1e9:,.0f} GB/s, {self.rate / roof:.0%} of the "
            f"limit that {limit} sets.\nA large GEMM reaches {self.peak_flops / 1e12:.3g} "
            f"TFLOP/s here, and reading {self.peak_bytes / 1e9:,.0f} GB/s."
        )

    def chart(self) -> str:
        """Both axes are logarithmic. The roof is dotted, and the call is a star."""
        ridge = self.peak_flops / self.peak_bytes
        left = math.floor(math.log10(min(self.intensity, ridge / 10)))
        right = math.ceil(math.log10(max(self.intensity, ridge * 3)))

        def row_of(rate: float) -> int:
            return round(ROWS_PER_DECADE * math.log10(self.peak_flops / rate))

        width = (right - left) * COLUMNS_PER_DECADE + 1
        marks = {
            (row_of(self.roof(10 ** (left + column / COLUMNS_PER_DECADE))), column): "."
            for column in range(width)
        }
        column = round((math.log10(self.intensity) - left) * COLUMNS_PER_DECADE)
        marks[row_of(self.rate), column] = "*"

        lines = [f"{'TFLOP/s':>8}"]
        for row in range(min(marks)[0], max(marks)[0] + 1):
            label = f"{self.peak_flops / 1e12 / 10 ** (row / ROWS_PER_DECADE):.3g}"
            cells = "".join(marks.get((row, column), " ") for column in range(width))
            lines.append(f"{label:>8} |{cells}".rstrip())
        ticks = "".join(f"{10.0**power:<{COLUMNS_PER_DECADE}g}" for power in range(left, right + 1))
        return "\n".join([*lines, f"{'':9}+{'-' * width}", f"{'':10}{ticks.rstrip()}  FLOP/byte"])
