"""Runs a model's convolution modules on haloconv, by shadowing each one's `_conv_forward`."""

import weakref
from typing import Any, TypeVar

import torch
from torch import nn
from torch.autograd import forward_ad

from haloconv import _functional
from haloconv._arrays.torch import TORCH
from haloconv._call import Arrays, Call
from haloconv._errors import ArgumentError
from haloconv._options import KERNEL_VARIABLE, Options, kernel_from_environment
from haloconv._strides import suggests_channels_last
from haloconv.torch import _operators

Model = TypeVar("Model")

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_PLAIN = (torch.Tensor, nn.Parameter)

# Asked on every call, so bound once; the public spellings of the last four cost several times as much.
_identify, _default_precision = TORCH.identify, TORCH.default_precision
_is_compiling = torch.compiler.is_compiling
_is_grad_enabled = torch.is_grad_enabled
_any_autocast = torch._C._is_any_autocast_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = torch._C._is_tracing
_in_func_transform = torch._C._are_functorch_transforms_active


def _padding(module: Any) -> Any:
    """As PyTorch reads it: from one attribute for a number of zeros, and from another for all else."""
    if module.padding_mode == "zeros" and not isinstance(module.padding, str):
        return module.padding
    left, right, top, bottom = module._reversed_padding_repeated_twice
    return (top, bottom), (left, right)


def _pair(value: Any) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values * 2 if len(values) == 1 else values


def _why_not_tensors(input: Any, weight: Any, bias: Any) -> str | None:
    for tensor in (input, weight) if bias is None else (input, weight, bias):
        if tensor.dtype != input.dtype or tensor.device != input.device:
            return "its tensors differ in dtype or device"
    return _operators.why_not(input)


def _prepare(module: Any, arrays: Arrays) -> Call | str:
    """The call, or why PyTorch must take it. If it is simply wrong, PyTorch then raises its own exception."""
    if refusal := _why_not_tensors(*arrays[:3]):
        return refusal
    geometry = (module.stride, _padding(module), module.dilation, module.groups, module.padding_mode)
    try:
        return _functional.prepare(arrays, Options(2, *geometry, kernel=kernel_from_environment()), None)[0]
    except ArgumentError as error:
        if KERNEL_VARIABLE in str(error):
            raise
        return str(error)


class _ConvForward:
    """One module's `_conv_forward`. It reads the module's attributes and is given its weights anew on every call."""

    def __init__(self, module: Any) -> None:
        self.module = weakref.ref(module)  # a cycle would keep a deleted model's memory until the next collection
        self.refusal: str | None = None  # why the last call ran on PyTorch
        self.last: tuple[Any, Any] = (None, None)  # a key and its call: one comparison is cheaper than a look-up

    def __reduce__(self) -> tuple[Any, ...]:
        return _ConvForward, (self.module(),)  # so a deep copy or a pickle refers to its own module

    def __call__(self, input: Any, weight: Any, bias: Any) -> Any:
        module: Any = self.module()
        if _is_compiling():
            input, weight, bias = _operators.autocast(input, weight, bias)
            if _why_not_tensors(input, weight, bias):
                return nn.Conv2d._conv_forward(module, input, weight, bias)
            return _through_operator(module, input, weight, bias)
        if type(input) not in _PLAIN or type(weight) not in _PLAIN:
            return self._on_pytorch("it was given a tensor subclass", input, weight, bias)
        if _is_jit_tracing() or _in_func_transform() or forward_ad._current_level >= 0:
            return self._on_pytorch("it ran under torch.jit, torch.func or forward-mode AD", input, weight, bias)
        if _any_autocast():
            input, weight, bias = _operators.autocast(input, weight, bias)

        arrays = (input, weight, bias, None, None)
        try:
            (input_address, input_key), (weight_address, weight_key) = _identify(input), _identify(weight)
            bias_address, bias_key = (0, None) if bias is None else _identify(bias)
        except (RuntimeError, AttributeError):
            return self._on_pytorch("it was given something other than a strided tensor", input, weight, bias)
        settings = (module.stride, module.padding, module._reversed_padding_repeated_twice, module.dilation,
                    module.groups, module.padding_mode, _default_precision(input),
                    kernel_from_environment())  # fmt: skip
        generation, (last_key, call) = _functional.generation, self.last
        if (input_key, weight_key, bias_key, settings, generation) != last_key:
            call = _prepare(module, arrays)
            if isinstance(call, str):
                return self._on_pytorch(call, input, weight, bias)
            kept = tuple(list(setting) if isinstance(setting, list) else setting for setting in settings)
            self.last, self.refusal = ((input_key, weight_key, bias_key, kept, generation), call), None
        if _dispatch_modes() or (_is_grad_enabled() and TORCH.needs_gradient(arrays)):
            result = _through_operator(module, input, weight, bias)
        else:
            result = call.run([input_address, weight_address, bias_address, 0, 0], arrays)
        return result if module.padding_mode == "zeros" else _as_after_padding(result, module.padding_mode, weight)

    def _on_pytorch(self, refusal: str, input: Any, weight: Any, bias: Any) -> Any:
        result = nn.Conv2d._conv_forward(self.module(), input, weight, bias)
        self.last, self.refusal = (None, None), refusal  # only now: a call that PyTorch refuses ran nowhere
        return result


def _as_after_padding(result: Any, mode: str, weight: Any) -> Any:
    """PyTorch's padded copy is channels-first on CUDA, and if circular. Then only the weight's order counts."""
    forgets = result.is_cuda or mode == "circular"
    return result.contiguous() if forgets and not suggests_channels_last(weight.shape, weight.stride()) else result


def _through_operator(module: Any, input: Any, weight: Any, bias: Any) -> Any:
    rows, columns = (_pair(padding) for padding in _pair(_padding(module)))
    stride, dilation = _pair(module.stride), _pair(module.dilation)
    return _operators.conv2d(input, weight, bias, stride, (rows, columns), dilation, module.groups, module.padding_mode)


def _is_patched(module: Any) -> bool:
    return isinstance(vars(module).get("_conv_forward"), _ConvForward)


def _why_not_module(module: Any) -> str | None:
    if not isinstance(module, nn.Conv2d):
        return f"haloconv has no kernels for {type(module).__name__}"
    if not _is_patched(module) and getattr(module._conv_forward, "__func__", None) is not nn.Conv2d._conv_forward:
        return f"{type(module).__name__} has a _conv_forward of its own"
    return None


def _bypasses_hook(module: Any) -> bool:
    """Whether a subclass's `forward` calls a functional convolution itself, as far as the names in it tell."""
    names = getattr(getattr(type(module).forward, "__code__", None), "co_names", ())
    return any("conv2d" in name for name in names) and "_conv_forward" not in names


def _convolutions(model: Any) -> list[tuple[str, Any]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return [(name, module) for name, module in model.named_modules() if isinstance(module, _CONVOLUTIONS)]


def patch(model: Model) -> Model:
    """Makes every `Conv2d` in the model run on haloconv, and returns the same model.

    Classes, parameters and `state_dict` stay as they are. `report` lists the layers that stay with PyTorch.
    """
    for _, module in _convolutions(model):
        if _why_not_module(module) is None:
            module._conv_forward = _ConvForward(module)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, and returns the same model."""
    for _, module in _convolutions(model):
        if _is_patched(module):
            del module._conv_forward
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
        if reason is None and _bypasses_hook(module):
            reason = f"{type(module).__name__}.forward does not call _conv_forward"
        if reason := reason or _operators.why_not(module.weight) or module._conv_forward.refusal:
            reasons[name] = reason
    return reasons
