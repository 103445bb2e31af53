"""The loads that the engine and the server are measured under."""

from random import Random
from typing import NamedTuple

Prompts = list[list[int]]


class Workload(NamedTuple):
    """Requests that come at once, with random prompts."""

    batch: int
    input_len: int
    output_len: int
    # How many of the input tokens are the same in every prompt.
    shared_len: int = 0

    @property
    def counts_input(self) -> bool:
        """With one token out, nothing is decoded, so the figure is the prompts' tokens a second."""
        return self.output_len == 1

    def check_fits(self, context: int) -> None:
        """Or else the engine would end its requests early."""
        if self.input_len + self.output_len > context:
            raise ValueError(f"{self} exceed the context, {context} tokens")

    def prompts(self, rng: Random, vocabulary: int) -> Prompts:
        """New each time, so that the prefix cache holds none of them beforehand."""
        shared = rng.choices(range(vocabulary), k=self.shared_len)
        own = self.input_len - self.shared_len
        return [shared + rng.choices(range(vocabulary), k=own) for _ in range(self.batch)]

    def __str__(self) -> str:
        shared = f" ({self.shared_len} shared)" if self.shared_len else ""
        return f"batch {self.batch}, {self.input_len} tokens in{shared} and {self.output_len} out"


WORKLOADS = {
    "b1": Workload(1, 128, 256),
    "b32": Workload(32, 512, 256),
    "b200": Workload(200, 1000, 500),
    "prefix": Workload(64, 4096 + 64, 128, shared_len=4096),
    "prefill": Workload(1, 16384, 1),
}
