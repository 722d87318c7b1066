"""A sample of every family and loader, on allocations of the exact size, for compute-sanitizer to watch."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from cases import FIRST, LAST, Case, expected
from runners import Gpu

from haloconv._backends.cuda.runtime import driver
from haloconv._core import reference
from haloconv._planning import planner

DENSE = Case(batch=2, channels=136, filters=72, sizes=(9, 24), padding=1, bias=FIRST, mode="fp16")
LAYERS = [
    DENSE,
    replace(DENSE, input=LAST, weight=LAST, residual=LAST),
    replace(DENSE, mode="fp32", sizes=(7, 7), taps=(1, 1), padding=0),
    replace(DENSE, channels=1, filters=1, groups=24, stride=2),
    replace(DENSE, channels=24, sizes=(3, 5, 8), taps=(2, 3, 3)),
    replace(DENSE, channels=24, sizes=(3, 8), stride=(1, 2), operation="transposed"),
    replace(DENSE, channels=72, bias=None, operation="filter_gradient"),
    replace(DENSE, channels=72, bias=None, sizes=(18, 14), taps=(1, 1), padding=0, operation="filter_gradient"),
]


def sample(runner):
    for kernel in runner.backend.KERNELS:
        seen = set()
        for case in LAYERS:
            for choice in [] if runner.why_not(case, kernel) else runner.choices(case, kernel):
                kind = tuple(
                    choice.settings.get(name) for name in ("loader", "stream_k", "skewed", "regrouped", "copies")
                )
                if kind not in seen or (case, kernel) not in seen:
                    seen |= {kind, (case, kernel)}
                    yield case, choice


def check(runner, case, choice, program):
    arrays = case.arrays()
    result, allowed = expected(case.problem, arrays, "integers")
    memory = {name: placed.allocation[placed.extent] for name, placed in arrays.items()}
    sizes = {name: part.size for name, part in memory.items()}
    sizes |= {"packed": choice.packed_bytes, "workspace": choice.workspace_bytes}
    owners = {name: driver.Allocation(size, 0) for name, size in sizes.items() if size}
    at = {name: owner.address for name, owner in owners.items()}
    for name, part in memory.items():
        driver.checked(driver.cu.cuMemcpyHtoD(at[name], part.ctypes.data, part.size))
    if choice.packing:
        program.pack_and_run(at, at["packed"], 0)
    else:
        program.run(at, 0)
    driver.checked(driver.cu.cuMemcpyDtoH(memory["output"].ctypes.data, at["output"], sizes["output"]))
    assert not (wrong := reference.first_wrong(arrays["output"].array, result, allowed)), (
        wrong,
        case,
        choice.settings,
    )


if __name__ == "__main__":
    gpu = Gpu(sms=5)
    jobs = list(sample(gpu))
    with ThreadPoolExecutor() as pool:
        programs = list(pool.map(lambda job: planner.build(gpu.backend, job[1], 0), jobs))
    with driver.current(0):
        for job, built in zip(jobs, programs, strict=True):
            check(gpu, *job, built)
    print(f"all launches are right: {len(jobs)}")
