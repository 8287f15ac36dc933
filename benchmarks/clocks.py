"""Timing, memory, operation counts and the matrix-multiply ceiling, on a CPU or a GPU."""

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

FEWEST_REPEATS = 3
WARM_UP_STEPS = 2  # the first makes the optimiser's state, so the second is the first to need all its memory


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def repeats(seconds: float, fewest: int = FEWEST_REPEATS) -> Iterator[None]:
    """Yields until both that much time has passed and it has yielded `fewest` times."""
    start, count = time.perf_counter(), 0
    while count < fewest or time.perf_counter() - start < seconds:
        yield
        count += 1


def mean_seconds(work: Callable[[], object], seconds: float, fewest: int = FEWEST_REPEATS) -> float:
    """The time of one call, after one that is not counted."""
    work()
    start, count = now(), 0
    for _ in repeats(seconds, fewest):
        work()
        count += 1
    return (now() - start) / count


class Ceiling:
    """The rate of a large square matrix product. It is probed between steps, since a shared machine's speed drifts."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        size = 1024 if device.type == "cpu" else 4096
        self.matrix, self.products, self.seconds = torch.randn(size, size, device=device, dtype=dtype), 0, 0.0
        self.matrix @ self.matrix  # warms up

    def probe(self, seconds: float) -> None:
        start = now()
        while (taken := now() - start) < seconds or not self.products:
            self.matrix @ self.matrix
            self.products += 1
        self.seconds += taken

    @property
    def gflops(self) -> float:
        return 2 * len(self.matrix) ** 3 * self.products / self.seconds / 1e9


def peak_gib(device: torch.device) -> float:
    """On a GPU, of its tensors. On a CPU, of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def convolution_gradient_flops(output: torch.Size, given: torch.Size, weight: torch.Size, *rest: Any, **_: Any) -> int:
    """Each gradient costs what the convolution did. torch's own formula counts a grouped one as dense."""
    transposed, wanted = rest[4], rest[7]
    places = given if transposed else output
    return 2 * places[0] * math.prod(places[2:]) * math.prod(weight) * sum(wanted[:2])


def lstm_flops(given: torch.Size, for_input: torch.Size, for_state: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * given[0] * given[1] * (math.prod(for_input) + math.prod(for_state))


@contextmanager
def counting() -> Iterator[FlopCounterMode]:
    """Counts the operations of matrix products and convolutions. cuDNN and fused attention would hide theirs."""
    formulas = {
        torch.ops.aten.convolution_backward: convolution_gradient_flops,
        torch.ops.aten.mkldnn_rnn_layer: lstm_flops,
        torch.ops.aten.mkldnn_rnn_layer_backward: lambda *shapes, **_: 2 * lstm_flops(*shapes),
    }
    with (
        torch.compiler.set_stance("force_eager"),
        torch.backends.cudnn.flags(enabled=False),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False, custom_mapping=formulas) as counter,
    ):
        yield counter
