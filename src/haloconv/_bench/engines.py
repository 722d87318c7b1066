"""ONNX Runtime and ncnn as peers on the CPU. Each gets a network of one layer, and prepares its filter beforehand."""

import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from haloconv._backends.cpu.threads import thread_limit
from haloconv._bench.cases import Case, Mode

Convolve = Callable[[np.ndarray], np.ndarray]


def _onnx_runtime(case: Case, weight: np.ndarray) -> Convolve:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    stride, padding, dilation, groups = case.geometry
    node = helper.make_node(
        "Conv", ["x", "w"], ["y"], strides=stride, pads=padding * 2, dilations=dilation, group=groups
    )
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, case.shapes[i]) for name, i in (("x", 0), ("y", 2)))
    graph = helper.make_graph([node], "layer", [x], [y], [numpy_helper.from_array(weight, "w")])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_limit()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads would slow the next contender
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda input: session.run(None, {"x": input})[0]


def _ncnn(case: Case, weight: np.ndarray) -> Convolve:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = thread_limit()
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = net.opt.use_bf16_storage = False
    fields = {0: case.k, 6: weight.size, 7: case.groups}
    for number, (down, across) in enumerate((case.taps, case.dilation, case.stride, case.padding), start=1):
        fields |= {number: across, 10 + number: down}
    kind = "ConvolutionDepthWise" if case.groups > 1 else "Convolution"
    settings = " ".join(f"{number}={value}" for number, value in fields.items())
    stored = bytes(4) + weight.tobytes()  # a tag of 0 says float32
    if net.load_param_mem(f"7767517\n2 2\nInput x 0 1 x\n{kind} y 1 1 x y {settings}\n") or net.load_model_mem(stored):
        raise RuntimeError(f"ncnn could not load {case.label}")

    def convolve(input: np.ndarray, stored: bytes = stored) -> np.ndarray:  # the network may point into those bytes
        image = ncnn.Mat(input[0])
        with net.create_extractor() as extractor:
            extractor.input("x", image.clone() if input[0, 0].nbytes % 16 else image)  # its planes are so aligned
            return np.asarray(extractor.extract("y")[1])[None]

    return convolve


class Engine(NamedTuple):
    name: str
    packages: tuple[str, ...]
    takes: Callable[[Case], bool]
    make: Callable[[Case, np.ndarray], Convolve]

    def suits(self, case: Case, mode: Mode) -> bool:
        is_plain = mode.dtype == mode.weight_dtype == "float32" and not case.is_channels_last(mode)
        return is_plain and case.op == "conv" and self.takes(case)


_ENGINES = {
    "onnxruntime": Engine("ONNX Runtime", ("onnxruntime", "onnx"), lambda case: True, _onnx_runtime),
    "ncnn": Engine("ncnn", ("ncnn",), lambda case: case.rank == 2 and case.n == 1, _ncnn),
}


def installed() -> dict[str, Engine]:
    return {
        family: engine for family, engine in _ENGINES.items() if all(map(importlib.util.find_spec, engine.packages))
    }
