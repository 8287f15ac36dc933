"""Running a function over a long signal in overlapping chunks, in constant memory."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from .audio import Blocks


def windows(blocks: Blocks, size: int, hop: int, align: int) -> Iterator[tuple[np.ndarray, int]]:
    """Yields a chunk every `hop` samples, with the number of leading samples that are only context.

    A short last chunk is lengthened backwards, by a multiple of `align`, so that it hears real audio.
    """
    buffer: np.ndarray | None = None
    start = 0  # of the next chunk within the buffer
    for block in blocks:
        buffer = block if buffer is None else np.concatenate([buffer, block], axis=-1)
        while buffer.shape[-1] > start + size:
            yield buffer[..., start : start + size], 0
            buffer, start = buffer[..., start:], hop
    if buffer is not None and buffer.shape[-1]:
        context = min(start, start + size - buffer.shape[-1]) // align * align
        yield buffer[..., start - context :], context


def overlap_add(
    blocks: Blocks,
    process: Callable[[np.ndarray], np.ndarray],
    size: int,
    overlap: int,
    batch_size: int = 1,
    fade: int | None = None,
    align: int = 1,
) -> Blocks:
    """Applies `process`, (batch, channels, samples) to (batch, any, samples), and cross-fades the results.

    The fade spans the overlap, or only its middle `fade` samples.
    """
    hop, fade = size - overlap, overlap if fade is None else fade
    from_edge = np.minimum(np.arange(size), np.arange(size)[::-1]) + 0.5
    weight = np.clip((from_edge - (overlap - fade) / 2) / max(fade, 0.5), 1e-9, 1).astype(np.float32)

    def results() -> Iterator[np.ndarray]:
        for _, alike in itertools.groupby(windows(blocks, size, hop, align), key=lambda window: window[0].shape):
            while batch := list(itertools.islice(alike, batch_size)):
                outputs = process(np.stack([chunk for chunk, _ in batch]))
                yield from (output[..., context:] for output, (_, context) in zip(outputs, batch, strict=True))

    total = weights = np.zeros(0, np.float32)
    for result in results():
        new_weights = weight[: result.shape[-1]].copy()
        new_total = result * new_weights
        if len(weights):
            yield total[..., :hop] / weights[:hop]
            new_total[..., :overlap] += total[..., hop:]
            new_weights[:overlap] += weights[hop:]
        total, weights = new_total, new_weights
    if len(weights):
        yield total / weights
