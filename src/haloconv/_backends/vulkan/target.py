"""What the planner knows about an adapter. It is plain data, so any adapter's limits can be tested on any other."""

from dataclasses import dataclass

OFFSET_ALIGNMENT = 256  # the coarsest that Vulkan lets an adapter demand of a binding's start


@dataclass(frozen=True)
class Target:
    name: str
    kind: str  # "discrete", "integrated", "software" or "other"
    binding_bytes: int  # the most that one array of a shader may span
    shared_bytes: int  # workgroup memory
    threads: int  # of a workgroup
    grid_side: int  # workgroups along one dimension of a dispatch
    staging_bytes: int = 32 * 2**20  # the library's promise

    @property
    def compute_units(self) -> int:
        """Vulkan does not tell, so this is a typical number."""
        return {"discrete": 96, "software": 2}.get(self.kind, 16)

    def __str__(self) -> str:
        return f"{self.name} ({self.kind})"
