"""Writing one step of a causal enhancer, STFT included, as an ONNX graph. Axes: N frame length, F bins."""

import copy
import logging
import math
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import require
from common.files import MARK, atomic_write
from tasks.enhance.streaming import CausalEnhancer, require_causal

if TYPE_CHECKING:
    import onnxscript


def _rotations(rows: int, columns: int, period: int) -> tuple[Tensor, Tensor]:
    """The real and imaginary parts of exp(-2 pi i * row * column / period), each (rows, columns)."""
    angles = torch.outer(torch.arange(rows), torch.arange(columns)).double() * (-2 * math.pi / period)
    return angles.cos().float(), angles.sin().float()


def _dft_matrix(size: int) -> Tensor:
    """The DFT as a real matrix (2 * size, 2 * size), for columns of real parts followed by imaginary parts."""
    real, imaginary = _rotations(size, size, size)
    return torch.cat([torch.cat([real, -imaginary], 1), torch.cat([imaginary, real], 1)])


class MatrixFourier(nn.Module):
    """Stands in for `models.live_parts.Fourier` on a single frame, by one Cooley-Tukey step of two matrix products.

    ONNX Runtime's own DFT is slow unless N is a power of two, and one dense matrix would outweigh the network.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.rows = max(factor for factor in range(1, math.isqrt(size) + 1) if size % factor == 0)
        self.columns = size // self.rows
        self.first = _dft_matrix(self.rows)
        self.twiddles = _rotations(self.rows, self.columns, size)
        self.second = _dft_matrix(self.columns)
        # In the inverse, each bin but the first and the last also stands for its negative frequency.
        counts = F.pad(torch.full((size // 2 - 1,), 2.0), (1, 1), value=1)
        self.conjugate_and_scale = torch.stack([counts, -counts]) / size

    def dft(self, signal: Tensor) -> Tensor:
        """The DFT of a complex signal, from (2, N) to (2, N)."""
        real, imaginary = (self.first @ signal.reshape(2 * self.rows, self.columns)).chunk(2)
        cos, sin = self.twiddles
        rotated = torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], 1)  # (rows, 2 * columns)
        return (self.second @ rotated.T).reshape(2, self.size)

    def forward(self, frames: Tensor) -> Tensor:
        signal = F.pad(frames.reshape(1, self.size), (0, 0, 0, 1))  # with an imaginary part of zeros
        return self.dft(signal)[:, : self.size // 2 + 1].reshape(2, *frames.shape[:-1], -1)

    def inverse(self, spectrum: Tensor) -> Tensor:
        conjugate = F.pad(spectrum.reshape(2, -1) * self.conjugate_and_scale, (0, self.size // 2 - 1))
        return self.dft(conjugate)[0].reshape(*spectrum.shape[1:-1], self.size)


class OneStep(nn.Module):
    """One hop of a mono stream, with the whole state in one flat tensor."""

    def __init__(self, model: CausalEnhancer) -> None:
        super().__init__()
        self.rate = model.config.sample_rate
        self.hop = model.hop_samples(self.rate)
        self.model = copy.deepcopy(model)
        if hasattr(self.model, "fourier"):
            self.model.fourier = MatrixFourier(2 * self.hop)

        state: dict[str, Tensor] = {}
        self.model.step(torch.zeros(1, 1, self.hop), self.rate, state)
        self.shapes = {name: tensor.shape for name, tensor in state.items()}
        self.sizes = [tensor.numel() for tensor in state.values()]

    def forward(self, frame: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        pieces = zip(self.shapes.items(), state.split(self.sizes), strict=True)
        named = {name: piece.view(shape) for (name, shape), piece in pieces}
        output = self.model.step(frame[None], self.rate, named)
        return output[0], torch.cat([named[name].flatten() for name in self.shapes])


def _write_int8(model: "onnxscript.ir.Model", fixed: set[str], path: Path) -> None:
    """Writes the graph with 8-bit weights in its large layers, but not in the `fixed` matrices that shape spectra."""
    import onnxscript  # both are slow to import
    from onnxruntime.quantization import quantize_dynamic

    # The exporter reorders a large LSTM's gates within the graph, but the quantiser needs weights that are constants.
    onnxscript.optimizer.optimize(model, input_size_limit=sys.maxsize, output_size_limit=sys.maxsize)
    graph = onnxscript.ir.to_proto(model)
    large = {weight.name for weight in graph.graph.initializer if math.prod(weight.dims) >= 10_000} - fixed
    layers = [node.name for node in graph.graph.node if large.intersection(node.input)]
    require(layers, "this model is too small to gain by --int8: export it without")
    layers += [f"{name}_MatMul" for name in layers]  # what the quantiser calls a Gemm that it has split
    del graph.graph.value_info[:]  # it transposes weights, and would trip over their recorded shapes
    logging.disable(logging.WARNING)  # it recommends a preprocessing step that this graph does not need
    try:
        # Without `reduce_range`, processors that lack VNNI overflow.
        quantize_dynamic(graph, path, ["MatMul", "LSTM"], reduce_range=True, nodes_to_quantize=layers)
    finally:
        logging.disable(logging.NOTSET)


@torch.no_grad()
def export_onnx(model: object, path: Path, int8: bool = False) -> dict[str, int]:
    """Writes the graph of a model that is on the CPU to `path`. Returns the metadata that it stored there."""
    step = OneStep(require_causal(model, "export")).eval()
    inputs = (torch.zeros(1, step.hop), torch.zeros(sum(step.sizes)))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the optional packages that are absent
    with warnings.catch_warnings(action="ignore"):  # all are about torch's own internals
        program = torch.onnx.export(
            step,
            inputs,
            input_names=["frame", "state"],
            output_names=["output", "next_state"],
            opset_version=18,
            verbose=False,
        )
    assert program is not None

    metadata = {"sample_rate": step.rate, "delay_samples": step.model.delay_hops * step.hop}
    program.model.metadata_props.update({name: str(value) for name, value in metadata.items()})
    program.model.doc_string = MARK
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, which hold the paths of the user's files
    with atomic_write(path) as scratch:
        if int8:
            _write_int8(program.model, {name for name, _ in step.named_buffers()}, scratch)
        else:
            scratch.write_bytes(program.model_proto.SerializeToString())
    return metadata


def is_exported(path: Path) -> bool:
    """Whether `export_onnx` wrote this file."""
    import onnx  # slow to import

    return onnx.load(path, load_external_data=False).doc_string == MARK
