"""The contract between the planner and a back end. Back ends are imported on first use, and never import each other."""

import ctypes
import enum
import importlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, cast

from haloconv._core.problem import Problem, round_up

NAMES = ("cpu", "cuda", "vulkan")
SCRATCH_ALIGNMENT = 256  # of each array within a call's scratch
MOST_WORKSPACE = 32 * 2**20  # bytes: what the library promises to take at most, beside a packed filter

# By the names of `Problem.arrays`; and "workspace" and "moments", where a choice has them.
Addresses = dict[str, int]


class Folding(enum.IntEnum):
    """Which problems with `digits` a back end takes."""

    NONE = 0
    WHOLE = 1
    WITH_SKIPS = 2
    RAGGED = 3  # in some families only


class Search(NamedTuple):
    """How far a family looks for candidates."""

    wide: bool = True  # if not, it may leave out all but the likeliest
    like: Mapping[str, Any] = {}  # a stored winner's settings, which it does not leave out


class Spec(Protocol):
    """A kernel. It follows from a layer, with no sizes, and it alone decides the source. It is frozen and hashable."""

    def bind(self, problem: Problem) -> "Choice | None":
        """Its best way to run a restated problem of its layer; None if the sizes or alignment do not suit it. Pure."""


class Choice(Protocol):
    """One way to run one problem on one target. It is frozen, and making one compiles nothing."""

    @property
    def kernel(self) -> str:
        """The family's name."""

    @property
    def spec(self) -> Spec | None:
        """None where tiles are no part of the compiled code."""

    @property
    def seconds(self) -> float:
        """The cost model's estimate."""

    @property
    def packing(self) -> Hashable | None:
        """The format into which the filter is rewritten first; None if it is read in place."""

    @property
    def packed_bytes(self) -> int: ...

    @property
    def workspace_bytes(self) -> int:
        """Scratch other than the packed filter, which the caller allocates."""

    @property
    def settings(self) -> dict[str, Any]:
        """What tells it from its family's other candidates, as JSON's types.

        Tuning files hold these, so a new one must be 0 or False for the candidates that there were before it.
        """

    def explain(self) -> dict[str, str]:
        """Labelled lines for people: at least "tile" and "split"."""


class Program(Protocol):
    """A built Choice. It is safe to call from several threads."""

    def pack(self, weight: int, packed: int, stream: int) -> None:
        """Called only where the choice has a packing. `weight` may have any alignment."""

    def run(self, addresses: Addresses, stream: int) -> None:
        """The "weight" is the packed filter where the choice has a packing."""

    def pack_and_run(self, addresses: Addresses, packed: int, stream: int) -> None:
        """Both, for a "weight" of the planned alignment and a `packed` that serves one call. It changes `addresses`."""
        self.pack(addresses["weight"], packed, stream)
        addresses["weight"] = packed
        self.run(addresses, stream)


class Backend(Hashable, Protocol):
    """A back end is a module with these names."""

    KERNELS: Sequence[str]  # its families; "plain" is the baseline, and is used only when asked for
    MOST_SPECS: int  # for one layer; 0 if its choices have none
    FOLDING: Folding

    def target(self, ordinal: int) -> Any:
        """A frozen description of a device; its str() is for people."""

    def restated(self, problem: Problem, target: Any) -> Problem:
        """The same sums on the same memory, as the next two take them. It raises if no family can run them. Pure."""

    def why_not(self, kernel: str, problem: Problem, target: Any) -> str | None:
        """The rule of a family that a problem breaks, if any. Pure and quick."""

    def candidates(self, kernel: str, problem: Problem, target: Any, search: Search) -> Iterable[Choice]:
        """Where `why_not` gave None. There may be none, if no tile fits the device. Pure."""

    def regrouping(self, problem: Problem, tap_places: tuple[int, ...], target: Any) -> Choice | None:
        """A choice whose output is the filter as [K][tap][C], with C padded to 16 and tap t at `tap_places[t]`.

        None where the kernels would gain nothing from it. Pure.
        """

    def build(self, choice: Any, ordinal: int) -> Program: ...

    def measure(
        self, runs: Sequence[Callable[[int], None]], expected_seconds: float, ordinal: int, after: int
    ) -> list[float]:
        """The seconds that each run takes on the stream that it is given, once the stream `after` has finished."""

    def allocate(self, nbytes: int, ordinal: int) -> tuple[object, int]:
        """An owner and its address, for arrays whose library lends no allocator."""

    def copy(self, to: int, source: int, nbytes: int, ordinal: int, stream: int) -> None: ...

    def synchronize(self, ordinal: int) -> None:
        """Waits for stream 0."""


class WithoutSpecs(Backend, Protocol):
    """A back end whose MOST_SPECS is 0."""

    def usual_family(self, problem: Problem, target: Any) -> str:
        """The one that runs a restated problem, unless it is tuned or another is named. Pure."""


def load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))


def allocate_on_host(nbytes: int) -> tuple[object, int]:
    owner = ctypes.create_string_buffer(nbytes)
    return owner, ctypes.addressof(owner)


def workspace_offset(choice: Choice) -> int:
    """Scratch holds the packed filter, and then from this byte on the workspace."""
    return round_up(choice.packed_bytes, SCRATCH_ALIGNMENT)
