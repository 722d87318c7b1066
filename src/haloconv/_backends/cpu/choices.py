"""The ways to run a problem, and what each costs. Nothing here compiles or looks at the host."""

from dataclasses import dataclass
from typing import ClassVar

from haloconv._backends.cpu.machine import Target
from haloconv._problem import Problem, ceil_div

# The estimates only decide how many threads to wake and whether a call is long, so a typical core will do.
_CLOCK_HZ = 3e9
_LEAST_THREAD_SECONDS = 100e-6  # waking a helper and waiting for it takes about half of this


@dataclass(frozen=True)
class Choice:
    """Every family reads the caller's filter: none packs it."""

    problem: Problem
    target: Target

    kernel: ClassVar[str]
    packing: ClassVar[None] = None
    packed_bytes: ClassVar[int] = 0

    @property
    def tasks(self) -> int:
        raise NotImplementedError

    @property
    def cycles(self) -> float:
        """Of all threads together."""
        raise NotImplementedError

    @property
    def threads(self) -> int:
        """The most that a call uses."""
        worthwhile = int(self.core_seconds / _LEAST_THREAD_SECONDS)
        return max(1, min(self.target.cores, self.tasks, worthwhile))

    @property
    def core_seconds(self) -> float:
        return self.cycles / _CLOCK_HZ

    @property
    def seconds(self) -> float:
        return self.core_seconds / self.threads

    @property
    def workspace_bytes(self) -> int:
        return 0

    def _split(self) -> str:
        return f"{self.tasks} task{'s' * (self.tasks > 1)} on at most {self.threads} thread{'s' * (self.threads > 1)}"


@dataclass(frozen=True)
class Plain(Choice):
    kernel: ClassVar[str] = "plain"

    @property
    def task_outputs(self) -> int:
        return ceil_div(1 << 15, self.problem.terms)  # enough products to hide the taking of a task

    @property
    def tasks(self) -> int:
        return ceil_div(self.problem.output.size, self.task_outputs)

    @property
    def cycles(self) -> float:
        """Each product waits for the one before it; each tap and each output works out its addresses."""
        return self.problem.output.size * (4 * self.problem.terms + 20 * self.problem.taps + 100)

    def explain(self) -> dict[str, str]:
        return {"tile": "one output at a time", "split": self._split()}
