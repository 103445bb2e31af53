"""What a worker says of a family. The process that reads it has not imported torch."""

from typing import NamedTuple


class Verdict(NamedTuple):
    """Either the worst error as a share of what is allowed, or why there is none."""

    share: float | None = None
    refusal: str = ""
    failure: str = ""
    # Whether the process is fit for another trial.
    sound: bool = True

    @property
    def passed(self) -> bool:
        return not self.failure and (self.share is None or self.share <= 1)

    def __str__(self) -> str:
        if self.share is not None:
            return f"{'ok' if self.passed else 'WRONG'} {self.share:.2f}"
        return f"FAILED: {self.failure}" if self.failure else f"not on this GPU: {self.refusal}"
