"""The general family's kernel for a problem that multiplies nothing."""

from haloconv._backends.cuda.common import cost, geometry, params
from haloconv._backends.cuda.common.alignment import Alignment
from haloconv._backends.cuda.common.source import Config
from haloconv._backends.cuda.common.spec import CudaChoice, CudaSpec
from haloconv._backends.cuda.common.target import Target
from haloconv._core.problem import Problem, ceil_div

_THREADS, _THREAD_TASKS = 256, 4
_TASK_INSTRUCTIONS = 60


class FillSpec(CudaSpec[None]):
    @property
    def entry(self) -> str:
        return "haloconv_fill"

    @property
    def file(self) -> str:
        return "fma/fill.cu"

    @property
    def run(self) -> int:
        return max(self.alignment.output_run, self.alignment.plane_run)

    @property
    def tile(self) -> tuple[int, int, int, int]:
        channels = self.alignment.output_run
        return channels, 1, _THREADS * _THREAD_TASKS * self.run // channels, 1

    def constants(self, large: bool) -> Config:
        return {
            **params.layer_constants(self.layer, large),
            **params.register_epilogue_constants(self.layer, self.alignment),
            "THREADS": _THREADS,
            "THREAD_TASKS": _THREAD_TASKS,
        }

    def _bind(self, problem: Problem) -> "FillChoice":
        return FillChoice(self, problem)


class FillChoice(CudaChoice[FillSpec]):
    @property
    def _tasks(self) -> int:
        return self.problem.output.size // self.spec.run

    @property
    def shape(self) -> tuple[int, int, int]:
        return ceil_div(self._tasks, _THREADS * _THREAD_TASKS), _THREADS, 0

    def estimate(self) -> float:
        target = self.spec.target
        issue = self._tasks * _TASK_INSTRUCTIONS / target.sms / target.rates.fma_rate
        return cost.seconds(cost.overlapped(issue, cost.memory(self.problem, target)[0]), target)

    def values(self, large: bool) -> tuple[int, ...]:
        problem = self.problem
        counts = problem.out_channels, problem.pixels // problem.batch
        inner, outer = counts if geometry.is_channels_last(problem.output) else counts[::-1]
        divisors = params.divisors((inner // self.spec.run, outer), large)
        return *params.problem_values(problem, large), *divisors, self._tasks


def specs(layer: Problem, target: Target, alignment: Alignment) -> list[FillSpec]:
    run = 16 // layer.output.item_bytes
    return [FillSpec("fma", layer, target, None, params.register_epilogue_needs(layer, alignment, run, run))]
