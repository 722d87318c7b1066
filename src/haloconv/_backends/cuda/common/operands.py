"""What the tensor cores multiply, and where they may."""

from haloconv._backends.cuda.common.target import Target
from haloconv._core.problem import Problem

_FP8_STEP_CHANNELS = 32  # of one product


def operand_type(problem: Problem) -> tuple[str, int]:
    """The type, and its planes: three for float32 split into bfloat16 parts."""
    if problem.input.dtype != "float32" or problem.precision == "half":
        return problem.weight.dtype, 1
    return ("tf32", 1) if problem.precision == "tf32" else ("bfloat16", 3)


def why_no_fp8(problem: Problem, target: Target) -> str | None:
    """For the halo kernel, which alone has it."""
    if target.capability < 89:
        return f"the tensor cores of {target.arch} have none"
    if problem.in_channels < _FP8_STEP_CHANNELS:
        return f"a group has fewer than {_FP8_STEP_CHANNELS} input channels"
    return "the input is upsampled" if problem.upsamples else None


def products(planes: int) -> int:
    """That the tensor cores make for each one of the sum."""
    return planes * (planes + 1) // 2


def why_no_tensor_cores(problem: Problem, target: Target) -> str | None:
    if target.capability < 80 and operand_type(problem)[0] != "float16":
        return f"the tensor cores of {target.arch} take only float16"
    return None
