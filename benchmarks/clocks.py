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


def ceiling(device: torch.device, dtype: torch.dtype, seconds: float) -> float:
    """GFLOP/s of a large square matrix product."""
    size = 1024 if device.type == "cpu" else 8192
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    return 2 * size**3 / mean_seconds(lambda: matrix @ matrix, seconds) / 1e9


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


@contextmanager
def counting() -> Iterator[FlopCounterMode]:
    """Counts the operations of matrix products and convolutions. Fused RNNs and attention would hide theirs."""
    formulas = {torch.ops.aten.convolution_backward: convolution_gradient_flops}
    with (
        torch.compiler.set_stance("force_eager"),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        torch.backends.cudnn.flags(enabled=False),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False, custom_mapping=formulas) as counter,
    ):
        yield counter
