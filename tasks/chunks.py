"""Running a function over a long signal in overlapping chunks, in constant memory."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from common.audio import Blocks, windows


def _fade_window(size: int, overlap: int, fade: int) -> np.ndarray:
    """A (size,) trapezoid whose linear ramps of `fade` samples are centred in the overlap at each end.

    It never reaches zero, since the ends of the signal are covered by one chunk only and are divided by its weight.
    """
    positions = np.arange(size)
    distance_to_edge = np.minimum(positions, positions[::-1]) + 0.5
    ramp = (distance_to_edge - (overlap - fade) / 2) / max(fade, 0.5)
    return np.clip(ramp, 1e-9, 1).astype(np.float32)


def _process_in_batches(
    chunks: Iterator[tuple[np.ndarray, int]], process: Callable[[np.ndarray], np.ndarray], batch_size: int
) -> Iterator[np.ndarray]:
    """Batches consecutive chunks of equal shape, and yields the output for each chunk without its context."""
    for _, same_shape in itertools.groupby(chunks, key=lambda pair: pair[0].shape):
        while batch := list(itertools.islice(same_shape, batch_size)):
            outputs = process(np.stack([chunk for chunk, _ in batch]))
            for output, (_, context) in zip(outputs, batch, strict=True):
                yield output[..., context:]


def overlap_add(
    blocks: Blocks,
    process: Callable[[np.ndarray], np.ndarray],
    size: int,
    overlap: int,
    batch_size: int = 1,
    fade: int | None = None,
    align: int = 1,
) -> Blocks:
    """Applies `process` to overlapping chunks of `size` samples, and cross-fades the outputs into one stream.

    `process` maps (batch, channels, samples) to (batch, any channels, samples). The cross-fade spans the whole
    overlap, or only its middle `fade` samples. `align` is passed to `windows`.
    """
    hop = size - overlap
    window = _fade_window(size, overlap, overlap if fade is None else fade)

    # The weighted sum and the total weight over the previous chunk, which are complete only up to `hop`.
    previous_sum = np.zeros(0, np.float32)
    previous_weights = np.zeros(0, np.float32)
    for output in _process_in_batches(windows(blocks, size, hop, align), process, batch_size):
        weights = window[: output.shape[-1]].copy()
        weighted_sum = output * weights
        if len(previous_weights):
            yield previous_sum[..., :hop] / previous_weights[:hop]
            weighted_sum[..., :overlap] += previous_sum[..., hop:]
            weights[:overlap] += previous_weights[hop:]
        previous_sum = weighted_sum
        previous_weights = weights
    if len(previous_weights):
        yield previous_sum / previous_weights
