"""The halo kernel's two families, "wgmma" and "mma". They differ in the main loop alone."""

from haloconv._backends.cuda.halo.candidates import candidates, why_not

__all__ = ["candidates", "why_not"]
