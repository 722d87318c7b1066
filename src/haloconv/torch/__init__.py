"""haloconv in PyTorch models: `patch(model)`, or `torch.compile(model, backend="haloconv")`."""

from haloconv.torch import _backend
from haloconv.torch._patch import patch, report, unpatch

__all__ = ["patch", "report", "unpatch"]

_backend.register()
