"""The family for small problems: warps that load their own fragments, in one launch, with the filter read in place."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from haloconv._backends.cuda import geometry, params
from haloconv._backends.cuda.choice import LAUNCH_SECONDS, CudaChoice, memory_seconds
from haloconv._backends.cuda.launch import Launch
from haloconv._backends.cuda.operands import operand_type, why_no_tensor_cores
from haloconv._backends.cuda.source import Setting, stub
from haloconv._backends.cuda.target import Target
from haloconv._problem import Axis, Problem, ceil_div, round_up

_TILES = ((1, 1), (1, 2), (2, 2), (1, 4), (2, 4), (4, 2), (4, 4), (1, 8), (2, 8))  # fragments, octets
_LEAST_WARPS = 4


@dataclass(frozen=True)
class WarpConfig:
    fragments: int  # of 16 channels
    octets: int  # of 8 pixels
    split: int  # warps that share a tile's terms
    skewed: bool = False  # wide loads from planes whose size is no multiple of the run

    @property
    def warps(self) -> int:
        return max(self.split, _LEAST_WARPS)


def _unit_terms(problem: Problem) -> int:
    return 4 if operand_type(problem)[0] == "tf32" else 8


class WarpChoice(CudaChoice[WarpConfig]):
    @property
    def tile(self) -> tuple[int, int, int, int]:
        return 16 * self.config.fragments, 1, 8 * self.config.octets, 4 * _unit_terms(self.problem)

    @functools.cached_property
    def _loads(self) -> dict[str, Setting]:
        settings = params.matrix_settings(self.problem, _unit_terms(self.problem), self.config.octets)
        run = geometry.skewed_run(self.problem, min(self.config.octets, _unit_terms(self.problem)))
        if self.config.skewed:
            return settings | {"INPUT_RUN": run, "PLANE_SKEW": self.problem.input.strides[1] % run}
        return settings | {"PLANE_SKEW": 0}

    def _run(self, name: str) -> int:
        run = self._loads[name]
        assert isinstance(run, int)
        return run

    @property
    def _pixel_group(self) -> int:
        """At least two, so that four lanes' stores fill a sector."""
        return max(1 if self._loads["INPUT_ALONG_TERMS"] else self._run("INPUT_RUN"), min(self.config.octets, 2))

    @functools.cached_property
    def _numbered(self) -> Problem:
        """The problem whose pixels the kernel numbers: with skew, each plane is padded to whole blocks."""
        problem = self.problem
        if not self.config.skewed:
            return problem
        size = problem.axes[0].size
        padded = round_up(size, 2 * self._pixel_group)
        output = replace(problem.output, shape=(*problem.output.shape[:2], padded))
        return replace(problem, axes=(Axis(size, 1, pad_after=padded - size),), output=output)

    @functools.cached_property
    def _tiles(self) -> tuple[int, int]:
        channels, _, pixels, _ = self.tile
        return ceil_div(self.problem.out_channels, channels), ceil_div(self._numbered.pixels, pixels)

    @property
    def _blocks(self) -> int:
        return ceil_div(self._tiles[0] * self._tiles[1] * self.problem.groups * self.config.split, self.config.warps)

    @property
    def _steps(self) -> int:
        return ceil_div(self.problem.terms, self.tile[3] * self.config.split)

    @functools.cached_property
    def _step_loads(self) -> tuple[int, int]:
        """Of one lane, from the filter and from the input."""
        config, unit = self.config, _unit_terms(self.problem)
        patches = config.octets * unit // self._run("INPUT_RUN")
        return 2 * config.fragments * unit // self._run("FILTER_RUN"), patches * (1 + config.skewed)

    @functools.cached_property
    def _registers(self) -> tuple[int, int]:
        """What a lane always holds, and what it holds for each step in flight."""
        problem, config, (filters, patches) = self.problem, self.config, self._step_loads
        planes = operand_type(problem)[1]
        fixed = 28 + 4 * config.fragments * (config.octets + 1) * planes + config.octets * len(problem.axes)
        step = filters * ceil_div(self._run("FILTER_RUN") * problem.weight.item_bytes, 4)
        return fixed, step + patches * ceil_div(self._run("INPUT_RUN") * problem.input.item_bytes, 4)

    @property
    def batch_steps(self) -> int:
        """How many steps' loads are in flight at once; 0 if the registers do not hold one."""
        fixed, step = self._registers
        limit = 128 if self.config.warps > 8 else 200
        most = min((limit - fixed) // step, 4)
        return max(most, 0) and ceil_div(self._steps, ceil_div(self._steps, most))

    def _estimate_seconds(self) -> float:
        problem, target, config = self.problem, self.target, self.config
        channels, _, pixels, depth = self.tile
        filters, patches = self._step_loads
        planes, (fixed, step) = operand_type(problem)[1], self._registers
        products = 2 * config.fragments * config.octets * (2 * planes - 1)
        converted = (2 * config.fragments + config.octets) * depth // 4 * (problem.input.dtype == "float32")
        instructions = 4 * filters + (4 + 4 * (problem.taps > 1)) * patches + 4 * products + converted * planes**3
        ending = 60 + 12 * config.fragments * config.octets
        blocks = ceil_div(self._blocks, target.multiprocessors)
        resident = max(65536 // (32 * config.warps * (fixed + step * self.batch_steps)), 1)
        step_bytes = depth * (channels * problem.weight.item_bytes + pixels * problem.input.item_bytes)
        each = max(
            (self._steps * instructions + ending) / 3, self._steps * max(step_bytes / 40, 4 * (filters + patches))
        )
        latency = ceil_div(blocks, resident) * (ceil_div(self._steps, self.batch_steps) * 500 + 400)
        cycles = blocks * config.warps * each + latency + 2 * (self._steps * instructions + ending)
        return LAUNCH_SECONDS + max(cycles / target.clock_hz, memory_seconds(problem, target))

    def explain(self) -> dict[str, str]:
        split = self.config.split
        return super().explain() | {"split": f"the sum, over {split} warps of a block" if split > 1 else "none"}

    def _describe_launch(self) -> Launch:
        problem, config = self.problem, self.config
        large = params.is_large(problem, self._numbered.pixels)
        operand, planes = operand_type(problem)
        settings = {
            **params.problem_settings(problem, large),
            **self._loads,
            **params.register_epilogue_settings(problem, 2 * config.fragments, 2 * self._pixel_group),
            "Operand": operand,
            "PLANES": planes,
            "FRAGMENTS": config.fragments,
            "OCTETS": config.octets,
            "PIXEL_GROUP": self._pixel_group,
            "WARPS": config.warps,
            "SPLIT": config.split,
            "BATCH_STEPS": self.batch_steps,
        }
        values = params.problem_values(self._numbered, large)
        values += params.divisor(self._tiles[0], large) + params.divisor(self._tiles[1], large)
        shared_bytes = 512 * config.warps * config.fragments * config.octets if config.split > 1 else 0
        text = stub("warp.cu", settings, f"#define ARCH {self.target.capability}\n")
        return Launch("haloconv_warp", text, self._blocks, 32 * config.warps, shared_bytes, values)


def why_not(kernel: str, problem: Problem, target: Target) -> str | None:
    return why_no_tensor_cores(problem, target)


def candidates(kernel: str, problem: Problem, target: Target) -> Iterator[WarpChoice]:
    unit = _unit_terms(problem)
    steps = ceil_div(problem.terms, 4 * unit)
    splits = [split for split in (1, 2, 4, 8, 16) if split < 2 * steps]
    if problem.batch_invariant:  # the split sets the order of the sum
        splits = [max(split for split in splits if split <= 8)]
    for fragments, octets in _TILES:
        if 8 * fragments >= max(problem.out_channels, 9):
            continue
        run = geometry.skewed_run(problem, min(octets, unit))
        can_skew = run >= 4 and run > geometry.widest_run(problem.input, -1)
        for split in splits:
            for skewed in (False, True)[: 1 + can_skew]:
                choice = WarpChoice(kernel, problem, target, WarpConfig(fragments, octets, split, skewed))
                if choice.batch_steps and split * fragments * octets <= 96:  # 48 KiB of partial sums
                    yield choice
