"""Runs a model's convolution modules on haloconv, by shadowing one method of each."""

from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from haloconv.torch import _operators
from haloconv.torch._hooks import ConvForward, Hook, TransposedForward, pytorchs_conv_forward, rank_of

Model = TypeVar("Model")

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED)


def _method(module: Any) -> str:
    return "forward" if isinstance(module, _TRANSPOSED) else "_conv_forward"


def _is_patched(module: Any) -> bool:
    return isinstance(vars(module).get(_method(module)), Hook)


def _why_not_module(module: Any) -> str | None:
    if _is_patched(module):
        return None
    if isinstance(module, _TRANSPOSED):
        return f"this {type(module).__name__}'s forward has been replaced" if "forward" in vars(module) else None
    if getattr(module._conv_forward, "__func__", None) is not pytorchs_conv_forward(module):
        return f"{type(module).__name__} has a _conv_forward of its own"
    return None


def _bypasses_hook(module: Any) -> bool:
    """Whether a subclass's `forward` calls a functional convolution itself, as far as the names in it tell."""
    if isinstance(module, _TRANSPOSED):
        return False
    names = getattr(getattr(type(module).forward, "__code__", None), "co_names", ())
    return any(f"conv{rank_of(module)}d" in name for name in names) and "_conv_forward" not in names


def _stored_weight(module: Any) -> Any:
    """Reading a parametrised weight computes it, which in training moves a spectral norm on."""
    if not parametrize.is_parametrized(module, "weight"):
        return module.weight
    originals = module.parametrizations.weight
    return originals.original if originals.is_tensor else originals.original0


def _convolutions(model: Any) -> list[tuple[str, Any]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return [(name, module) for name, module in model.named_modules() if isinstance(module, _CONVOLUTIONS)]


def patch(model: Model) -> Model:
    """Makes every convolution module in the model, ordinary or transposed, run on haloconv, and returns the same model.

    Classes, parameters and `state_dict` stay as they are. `report` lists the layers that stay with PyTorch.
    """
    for _, module in _convolutions(model):
        if _why_not_module(module) is None:
            hook = TransposedForward if isinstance(module, _TRANSPOSED) else ConvForward
            setattr(module, _method(module), hook(module))
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, and returns the same model."""
    for _, module in _convolutions(model):
        if _is_patched(module):
            delattr(module, _method(module))
    return model


def report(model: Any) -> dict[str, str]:
    """The convolution modules that run on PyTorch, by name, each with the reason. It is empty if there are none.

    It judges by each module's class, its present weight and its last eager call.
    """
    reasons = {}
    for name, module in _convolutions(model):
        reason = _why_not_module(module)
        if reason is None and not _is_patched(module):
            reason = "it is not patched"
        if reason is None and getattr(module, _method(module)).module() is not module:
            reason = "it is a shallow copy of a patched module, and still runs that one; patch it again"
        if reason is None and _bypasses_hook(module):
            reason = f"{type(module).__name__}.forward does not call _conv_forward"
        if reason := reason or _operators.why_not(_stored_weight(module)) or getattr(module, _method(module)).refusal:
            reasons[name] = reason
    return reasons
