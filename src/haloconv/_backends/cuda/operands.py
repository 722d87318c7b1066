"""What the tensor cores multiply, and where they may."""

from haloconv._backends.cuda.target import Target
from haloconv._problem import Problem

_LEAST_SPLIT_TERMS = 32  # in shorter sums the split's own rounding would stand out beside float32's


def operand_type(problem: Problem) -> tuple[str, int]:
    """The type, and its planes: two for float32 split into a high and a low TF32."""
    if problem.input.dtype != "float32" or problem.precision == "half":
        return problem.weight.dtype, 1
    return "tf32", 1 if problem.precision == "tf32" else 2


def why_no_tensor_cores(problem: Problem, target: Target) -> str | None:
    operand, planes = operand_type(problem)
    if target.capability < 80 and operand != "float16":
        return f"the tensor cores of {target.arch} take only float16"
    if planes == 2 and problem.terms < _LEAST_SPLIT_TERMS:
        return f"float32 accuracy on tensor cores needs sums of at least {_LEAST_SPLIT_TERMS} terms"
    return None
