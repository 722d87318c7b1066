"""The files of timings, one for each GPU: a line of JSON for each problem, compressed. The first describes the GPU.

    [the case's fields, its mode, whether it is fused, [[kernel, config, alignment, binding, microseconds], ...]]

A timing names its spec in full, so it stays of use whether or not a search still finds that spec.
"""

import dataclasses
import json
import lzma
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from haloconv._arguments import fusion
from haloconv._backends import cuda
from haloconv._backends.cuda import direct, fma, image_copy, warp
from haloconv._backends.cuda.common import geometry
from haloconv._backends.cuda.common.alignment import Alignment
from haloconv._backends.cuda.common.target import Target
from haloconv._backends.cuda.direct.window import DirectConfig
from haloconv._backends.cuda.gradient import planar, sliding, staged
from haloconv._backends.cuda.gradient.stages import GradientConfig
from haloconv._backends.cuda.halo.layout import HaloConfig
from haloconv._backends.cuda.halo.spec import HaloChoice, HaloSpec
from haloconv._backends.cuda.halo.tiling import Shape
from haloconv._bench.cases import MODES, Case
from haloconv._core.layers import layer_of
from haloconv._core.problem import FilterGradient, Operand, Operands, Problem, Transposed
from haloconv._planning import transposed_split

FILES = {path.name.partition(".")[0]: path for path in sorted(Path(__file__).parent.glob("*.jsonl.xz"))}


class Record(NamedTuple):
    case: Case
    mode: str
    fused: bool  # as in a VAE: GroupNorm and SiLU before, and a bias, a residual and moments after
    timings: list[tuple[Any, float | None]]  # choices and their microseconds, if they have been measured


def problem_of(case: Case, mode: str, fused: bool) -> Problem:
    """Of a transposed convolution, its last part where it has the fewest."""
    problem = case.problem(MODES[mode])
    if isinstance(problem, Transposed):
        return [*transposed_split.parts(problem, cuda.FOLDING)][-1].problem
    if not fused:
        return problem
    by_sample = Operand("float32", (case.n, case.c), (case.c * (case.n > 1), 1))
    bias = Operand(problem.output.dtype, (case.k,), (1,))
    operands = Operands(scale=by_sample, shift=by_sample, bias=bias, residual=problem.output)
    steps = {"prologue": fusion.prologue(operands, "silu"), "epilogue": fusion.epilogue(operands, None)}
    return dataclasses.replace(problem, operands=operands, wants_moments=True, **steps)


def key_of(choice: Any) -> str:
    binding = None
    if isinstance(choice, HaloChoice):
        binding = "narrowed" if choice.grid.spare_columns else choice.grid.shared_tiles > 0
    binding = (choice.parts.count, choice.spec.copies) if isinstance(choice, staged.StagedChoice) else binding
    binding = (
        (choice.parts.count, False) if isinstance(choice, sliding.SlidingChoice | planar.PlanarChoice) else binding
    )
    return json.dumps([choice.kernel, choice.spec.config, choice.spec.alignment, binding])


def _choice(problem: Problem, target: Target, specs: dict[Any, Any], kernel: str, *fields: Any) -> Any:
    """None if today's spec no longer binds so. `specs` lets a layer's problems share them, and their rates."""
    (config, alignment, binding), layer = fields, layer_of(problem)
    needs = Alignment(*alignment)
    if isinstance(problem, FilterGradient):
        (_, copied), problem = binding, problem.forward
        layer = layer_of(staged.on_copies(problem) if copied else problem)
        if kernel == "direct":
            spec = sliding.SlidingSpec(kernel, geometry.as_2d(layer), target, DirectConfig(*config), needs)
        elif kernel == "wgmma" and planar.applies(problem):
            spec = planar.PlanarSpec(kernel, layer, target, planar.PlanarConfig(*config), needs)
        else:
            spec = staged.StagedSpec(kernel, layer, target, GradientConfig(*config), needs, copied)
    elif kernel in ("wgmma", "mma"):
        config = HaloConfig(Shape(*config[0]), *config[1:])
        spec = HaloSpec(kernel, layer_of(image_copy.after(problem)) if config.copies else layer, target, config, needs)
    elif kernel == "direct":
        spec = direct.DirectSpec(kernel, geometry.as_2d(layer), target, DirectConfig(*config), needs)
    elif kernel == "warp":
        spec = warp.WarpSpec(kernel, layer, target, warp.WarpConfig(*config), needs)
    else:
        spec = fma.FmaSpec(kernel, layer, target, fma.FmaConfig(*config), needs)
    spec = specs.setdefault(spec, spec)
    key = json.dumps([kernel, spec.config, *fields[1:]])  # a config's newer fields have their defaults
    choices = spec.choices(problem) if binding is not None else filter(None, [spec.bind(problem)])
    return next((choice for choice in choices if key_of(choice) == key), None)


def read(gpu: str) -> tuple[Target, list[Record]]:
    head, *lines = map(json.loads, lzma.decompress(FILES[gpu].read_bytes()).splitlines())
    target, records, specs = Target(**head), [], {}
    for fields, mode, fused, timings in lines:
        case = Case(**{name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()})
        problem = cuda.restated(problem_of(case, mode, fused), target)
        pairs = ((_choice(problem, target, specs, *key), microseconds) for *key, microseconds in timings)
        records.append(Record(case, mode, fused, [pair for pair in pairs if pair[0]]))
    return target, records


def write(gpu: str, target: Target, records: Iterable[Record]) -> None:
    lines: list[Any] = [dataclasses.asdict(target)]
    for case, mode, fused, timings in records:
        fields = {name: value for name, value in vars(case).items() if value and name not in ("name", "suite")}
        timed = [[*json.loads(key_of(choice)), time and round(time, 2)] for choice, time in timings]
        lines.append([{"h": None, "r": None} | fields, mode, fused, timed])
    text = "\n".join(json.dumps(line, separators=(",", ":")) for line in lines)
    FILES[gpu].write_bytes(lzma.compress(text.encode(), preset=9 | lzma.PRESET_EXTREME))
