"""What the planner knows about an adapter. It is plain data, so any adapter's limits can be tested on any other."""

import math
from dataclasses import dataclass

from haloconv._backends import MOST_WORKSPACE

OFFSET_ALIGNMENT = 256  # the coarsest that Vulkan lets an adapter demand of a binding's start


@dataclass(frozen=True)
class Target:
    name: str
    kind: str  # "discrete", "integrated", "software" or "other"
    binding_bytes: int  # the most that one array of a shader may span
    shared_bytes: int  # workgroup memory
    threads: int  # of a workgroup
    grid_side: int  # workgroups along one dimension of a dispatch
    staging_bytes: int = MOST_WORKSPACE

    @property
    def compute_units(self) -> int:
        """Vulkan does not tell, so this is a typical number."""
        return {"discrete": 96, "software": 2}.get(self.kind, 16)

    @property
    def most_loop_turns(self) -> float:
        """Of all a thread's loops together. After so many, lavapipe leaves them without a word."""
        return 65535 if self.name.startswith("llvmpipe") else math.inf

    def __str__(self) -> str:
        return f"{self.name} ({self.kind})"
