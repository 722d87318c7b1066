"""`plan` and `tune`, and what they return: a call whose options are fixed, and which can say how it runs."""

from collections.abc import Hashable, Sequence
from typing import Any

from haloconv import _autodiff
from haloconv._api.parameters import ActivationName, Ints, Padding, arrays_of, with_prologue
from haloconv._arguments.fusion import Prologue
from haloconv._arguments.options import Options, are_whole, hashable, kernel_from_environment
from haloconv._arrays import View, common_library
from haloconv._backends import Choice
from haloconv._core.errors import ArgumentError
from haloconv._core.problem import Problem
from haloconv._core.strides import telling_strides
from haloconv._planning import planner
from haloconv._runtime import tuner
from haloconv._runtime.call import Arrays, Call, PackedFilter, find, identify, inspect
from haloconv._runtime.call_cache import forget, options_for

_MAX_VARIANTS = 64  # `out` and `residual` may have any strides, so there is no end to them


def _geometry(view: View) -> dict[str, object]:
    strides = telling_strides(view.shape, view.strides)
    return {"dtype": view.dtype, "shape": view.shape, "device": str(view.device), "strides": strides}


def explain_choice(
    backend_name: str, target: object, choice: Choice, scratch_bytes: int, in_fp8: Problem | None
) -> str:
    """`in_fp8` is the problem, if that precision was asked for."""
    told = choice.explain()
    if in_fp8 and (reason := planner.why_no_fp8(backend_name, in_fp8, target, choice)):
        told = told | {"fp8": f"not used: {reason}"}
    lines = {
        "backend": f"{backend_name} ({target})",
        "kernel": choice.kernel,
        **told,
        "filter": told.get("filter") or (f"packed as {choice.packing}" if choice.packing else "read in place"),
        "scratch": f"{scratch_bytes} bytes",
        "estimate": f"{choice.seconds * 1e6:.1f} us",
    }
    return "\n".join(f"{label + ':':<10}{text}" for label, text in lines.items())


class Plan:
    """An immutable convolution for arrays of fixed shapes, strides and dtypes. `haloconv.plan` makes one."""

    __slots__ = ("_call", "_variants")

    def __init__(self, arrays: Arrays, options: Options) -> None:
        self._call = Call(arrays, options)
        # Arrays may differ from the planned ones in alignment and in the optional arguments, and so need other code.
        self._variants: dict[Hashable, Call] = {(identify(self._call.library, arrays)[1], None): self._call}

    def __call__(
        self,
        input: Any,
        weight: Any,
        bias: Any = None,
        *,
        prologue: Prologue | None = None,
        residual: Any = None,
        out: Any = None,
    ) -> Any:
        arrays = arrays_of(input, weight, bias, residual, out, prologue)
        spelt = (None, 1) if prologue is None else (prologue.activation, prologue.upsample)
        options = self._call.options
        planned = options.input_activation, options.upsample
        if (spelt != planned and hashable(spelt) != planned) or (prologue and not are_whole(spelt[1:])):
            raise ArgumentError(f"prologue has (activation, upsample)={spelt}, but the plan was made for {planned}")
        call, addresses = find(self._variants, arrays, None)
        if call is None:
            library, views = inspect(arrays)
            self._check_fit("input", views["input"])
            self._check_fit("weight", views["weight"], packed=isinstance(weight, PackedFilter))
            addresses, key = identify(library, arrays)
            call = self._variants.get((key, None)) or Call(arrays, options)
            if len(self._variants) >= _MAX_VARIANTS:
                self._variants.clear()  # one step, and so safe among threads; those in use come back
            self._variants[key, None] = call
        return _autodiff.run(call, addresses, arrays)

    def _check_fit(self, name: str, view: View, packed: bool = False) -> None:
        planned = _geometry(self._call.views[name])
        for what, value in _geometry(view).items():
            if value != planned[what] and not (packed and what == "strides"):
                raise ArgumentError(f"{name} has {what} {value}, but the plan was made for {planned[what]}")

    @property
    def scratch_bytes(self) -> int:
        """The memory that a call borrows beside its result. Passing a packed filter saves the filter's share."""
        return self._call.scratch_bytes

    def explain(self) -> str:
        """The kernel, tile and split, for people to read. The wording may change."""
        call = self._call
        in_fp8 = call.problem if call.options.precision == "fp8" else None
        return explain_choice(call.device.kind, call.target, call.choice, self.scratch_bytes, in_fp8)

    def pack(self, weight: Any) -> PackedFilter:
        """A snapshot of `weight` to pass in its place, which saves the packing that a call may otherwise do."""
        if isinstance(weight, PackedFilter):
            raise ArgumentError(f"weight={weight!r} is packed already")
        call = self._call
        library = common_library({"weight": weight})
        view = library.view("weight", weight)
        self._check_fit("weight", view)
        return call.snapshot(view, library.identify(weight)[0], call.bytes_allocator)

    def __repr__(self) -> str:
        call = self._call
        return f"<haloconv.Plan: {call.choice.kernel} on {call.device}, result {call.result.dtype} {call.result.shape}>"


def plan(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: str | Sequence[str] = "zeros",
    layout: str | None = None,
    filter_layout: str | None = None,
    precision: str | None = None,
    prologue: Prologue | None = None,
    activation: ActivationName = None,
    residual: Any = None,
    out: Any = None,
    batch_invariant: bool = False,
    backend: str | None = None,
    transposed: bool = False,
    output_padding: Ints = 0,
    kernel: str | None = None,
) -> Plan:
    """Plans a convolution for arrays like these, without reading or writing them. The filter's axes give its rank.

    Args:
        layout: The default is channels first, as for `filter_layout`.
        transposed: Plans a transposed convolution, which alone takes `output_padding`.
        kernel: Keeps to one kernel family, such as the baseline "plain". The default is the environment variable
            HALOCONV_KERNEL, and without it the cost model's choice.
    """
    kernel = kernel_from_environment() if kernel is None else kernel
    arrays = arrays_of(input, weight, bias, residual, out, prologue)
    library, views = inspect(arrays)
    if (rank := len(views["weight"].shape) - 2) not in (1, 2, 3):
        raise ArgumentError(f"weight has shape {views['weight'].shape}, but a filter has 3, 4 or 5 axes")
    if hashable(transposed) not in (True, False):
        raise ArgumentError(f"transposed={transposed!r} must be True or False")
    operation = "transposed" if transposed else "convolution"
    spelt: tuple[Any, ...] = (rank, stride, padding, dilation, groups, padding_mode, layout, filter_layout, precision,
                              activation, batch_invariant, backend, kernel, operation, output_padding)  # fmt: skip
    if prologue is not None:
        spelt = with_prologue(spelt, prologue)
    return Plan(arrays, options_for(library, input, spelt))


def tune(input: Any, weight: Any, *args: Any, **kwargs: Any) -> Plan:
    """As `plan`, with the same arguments, but measures the best few kernels and stores the winner for this device.

    From then on the convolutions and `plan` use it for such a call, in this process and in later ones. It reads the
    arrays and writes none of them. It takes a few seconds, mostly to compile, and waits for the device.
    """
    if isinstance(weight, PackedFilter):
        raise ArgumentError(f"weight={weight!r} suits only some kernels; tune with the filter itself, then pack it")
    call = plan(input, weight, *args, **kwargs)._call
    bias = args[0] if args else kwargs.get("bias")
    arrays = arrays_of(input, weight, bias, kwargs.get("residual"), kwargs.get("out"), kwargs.get("prologue"))
    if not call.is_empty:
        tuner.tune(call, identify(call.library, arrays)[0])
        forget()
    return Plan(arrays, call.options)
