"""The problems that both sides launch. As a script, it launches a card's from Python, on the driver that it finds."""

import sys
from dataclasses import replace
from typing import NamedTuple

from haloconv._arrays import Device, Library
from haloconv._bench.cases import MODES, Case, Storage
from haloconv._runtime import call

ADDRESSES = {
    name: (1 + i) << 40
    for i, name in enumerate(("input", "weight", "bias", "residual", "output", "workspace", "packed"))
}
STREAM = 12345


class Job(NamedTuple):
    case: Case
    mode: str
    bias: bool = False
    residual: bool = False
    activation: tuple = ()

    @property
    def weight_address(self):
        return ADDRESSES["weight"] + self.case.weight_offset * (4 if self.mode == "fp32" else 2)


SHARED = Case(1, 512, 40, 40, 512, 4, 4, padding=(1, 1))  # packs its own filter, and has stream-K, on both cards
LARGE_FILTER = Job(Case(1, 1024, 19, 19, 1024, 2, 2), "mixed")  # is packed by a launch of its own
JOBS = {
    "h100": {
        "stream-K": Job(SHARED, "mixed"),
        "large filter": LARGE_FILTER,
        "picked": Job(Case(1, 1280, 16, 16, 1280, 3, 3, padding=(1, 1)), "tf32"),
        "ragged": Job(Case(2, 128, 9, 7, 64, 3, 3, (2, 2), (1, 1), op="transposed"), "fp16"),
        "slices": Job(Case(256, 512, 7, 7, 512, 3, 3, padding=(1, 1), op="filter_gradient"), "fp16"),
        "fused": Job(Case(2, 64, 60, 48, 128, 3, 3, padding=(1, 0)), "nhwc", True, True, ("leaky_relu", 0.2)),
        "parts": Job(Case(2, 8, 9, 7, 8, 2, 1, (3, 2), op="transposed", output_padding=(1, 0)), "fp16", bias=True),
        "regrouped": Job(Case(4, 256, 64, 64, 7, 3, 3, (2, 2), (1, 1), op="transposed"), "nhwc"),
        "idle taps": Job(Case(1, 64, 32, 32, 64, 3, 3, padding=(1, 1, 1), d=1, t=3), "bf16"),
        "copies and join": Job(Case(32, 512, 7, 7, 512, 3, 3, padding=(1, 1), op="filter_gradient"), "fp16"),
        "copied input": Job(Case(32, 2048, 7, 7, 512, 1, 1), "fp16", bias=True),
        "1D": Job(Case(3, 6, None, 50, 6, None, 5, (2,), (1,), (3,), groups=3), "fp32", activation=("silu",)),
    },
    "rtx4090": {
        "stream-K": Job(SHARED, "mixed"),
        "large filter": LARGE_FILTER,
        "misaligned": Job(replace(SHARED, weight_offset=3), "mixed"),
        "cwhn": Job(Case(1, 4, 9, 8, 6, 3, 2, cwhn=True), "fp32"),
        "input gradient": Job(Case(2, 4, 9, 8, 6, 3, 3, (2, 2), op="input_gradient"), "tf32"),
    },
}


class Described(Library):
    """Its arrays are their descriptions, and all its scratch lies at one address."""

    name = "described"

    def identify(self, array):
        return array

    def view(self, name, array):
        return array.view(Device("cuda"))

    def allocator(self, dtype, shape, strides, device):
        return lambda: (None, ADDRESSES["workspace"])

    def stream_getter(self, device):
        return lambda: STREAM


def launch(job):
    case, mode = job.case, MODES[job.mode]
    output = Storage(mode.dtype, case.shapes[2], (0, 1, 2, 3) if case.cwhn else case.order(mode))
    arrays = case.storage(mode) | {"output": output}
    arrays |= {"bias": Storage(mode.dtype, (case.k,), (0,))} if job.bias else {}
    arrays |= {"residual": output} if job.residual else {}
    options = case.options(mode)._replace(activation=job.activation or None)
    addresses = {name: ADDRESSES[name] for name in arrays} | {"weight": job.weight_address}
    prepared = call.Call(arrays, options)
    print("job", prepared.scratch_bytes, prepared.choice.packed_bytes, flush=True)
    prepared.run(dict(addresses), arrays)
    if prepared.choice.packing:
        packed = prepared.snapshot(None, job.weight_address, lambda nbytes: lambda: (None, ADDRESSES["packed"]))
        arrays["weight"] = packed
        call.Call(arrays, options).run(addresses | {"weight": ADDRESSES["packed"]}, arrays)


if __name__ == "__main__":
    from haloconv._backends.cuda.halo.spec import READY_TOKEN

    call.common_library = lambda arrays, library=Described(): library  # noqa: B008
    print("token", READY_TOKEN.to_bytes(8, "little").hex(), flush=True)
    for each in JOBS[sys.argv[1]].values():
        launch(each)
