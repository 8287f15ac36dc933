"""Timers, peak memory, FLOP counts and peak matmul throughput, on a CPU or a GPU."""

import math
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

FEWEST_REPEATS = 3  # default for the smallest number of calls or steps that are timed
WARM_UP_STEPS = 2  # the first step allocates the optimiser's state, so only the second reaches peak memory


def now() -> float:
    """Returns the time in seconds, once the GPU has finished all queued work."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def repeats(seconds: float, fewest: int = FEWEST_REPEATS) -> Iterator[None]:
    """Drives a loop for at least `seconds`, and for at least `fewest` iterations."""
    start = time.perf_counter()
    count = 0
    while count < fewest or time.perf_counter() - start < seconds:
        yield
        count += 1


def mean_seconds(work: Callable[[], object], seconds: float, fewest: int = FEWEST_REPEATS) -> float:
    """Returns the mean time of a call to `work`, after one warm-up call."""
    work()
    start = now()
    count = 0
    for _ in repeats(seconds, fewest):
        work()
        count += 1
    return (now() - start) / count


def matmul_gflops(device: torch.device, dtype: torch.dtype, seconds: float) -> float:
    """Measures peak throughput in GFLOP/s on a large square matrix: the denominator of model FLOPs utilisation."""
    size = 1024 if device.type == "cpu" else 4096
    matrix = torch.randn(size, size, device=device, dtype=dtype)

    def multiply() -> None:
        matrix @ matrix
        now()  # or a GPU would be left with a long queue

    return 2 * size**3 / mean_seconds(multiply, seconds, fewest=1) / 1e9


def peak_gib(device: torch.device) -> float:
    """Returns peak memory in GiB: allocated tensors on a GPU, and the whole process's resident set on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 2**30


def convolution_gradient_flops(output: torch.Size, given: torch.Size, weight: torch.Size, *rest: Any, **_: Any) -> int:
    """Counts the FLOPs of aten.convolution_backward, from the shapes of the output, the input (`given`) and the weight.

    The input's gradient and the weight's each cost as much as the forward pass. torch's own formula overcounts,
    because it treats a grouped convolution as dense.
    """
    _bias_sizes, _stride, _padding, _dilation, transposed, _output_padding, _groups, output_mask = rest
    needs_input_gradient, needs_weight_gradient, _needs_bias_gradient = output_mask
    # The kernel is applied once at each position of the output, or of the input if the convolution is transposed.
    batch, _channels, *positions = given if transposed else output
    forward_flops = 2 * batch * math.prod(positions) * math.prod(weight)
    return forward_flops * sum([needs_input_gradient, needs_weight_gradient])


def lstm_flops(given: torch.Size, for_input: torch.Size, for_state: torch.Size, *_: Any, **__: Any) -> int:
    """Counts the FLOPs of a fused LSTM layer, from the shapes of its input (`given`) and its two weight matrices."""
    steps, batch, _features = given
    return 2 * steps * batch * (math.prod(for_input) + math.prod(for_state))


def lstm_gradient_flops(*shapes: Any, **_: Any) -> int:
    """Counts the FLOPs of a fused LSTM layer's backward pass, which are twice those of its forward pass."""
    return 2 * lstm_flops(*shapes)


@contextmanager
def counting() -> Iterator[FlopCounterMode]:
    """Counts the FLOPs of matmuls and convolutions, with the kernels that would hide theirs turned off."""
    formulas: dict[Any, Callable[..., int]] = {
        torch.ops.aten.convolution_backward: convolution_gradient_flops,
        torch.ops.aten.mkldnn_rnn_layer: lstm_flops,
        torch.ops.aten.mkldnn_rnn_layer_backward: lstm_gradient_flops,
    }
    with (
        torch.compiler.set_stance("force_eager"),
        torch.backends.cudnn.flags(enabled=False),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False, custom_mapping=formulas) as counter,
    ):
        yield counter
