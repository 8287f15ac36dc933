"""Running a causal enhancer on audio as it arrives. Axes: B batch, C channels, T samples."""

from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from common.errors import UserError
from tasks.contract import AudioModel
from tasks.inference import device_of


@runtime_checkable
class CausalEnhancer(AudioModel, Protocol):
    """What streaming and export ask of an enhancer. Inference calls `step` in place of `infer` if it has all this."""

    @property
    def delay_hops(self) -> int:
        """The number of hops by which the output of `step` lags its input."""

    def hop_samples(self, rate: int) -> int:
        """The number of samples in a hop, at a sample rate of `rate` Hz."""

    def step(self, wave: Tensor, rate: int, state: dict[str, Tensor]) -> Tensor:
        """The next whole hops of noisy speech (B, C, T), at any level, to as much clean speech.

        It updates `state` in place. An empty one, or one of zeros, starts a stream.
        """


def require_causal(model: object, use: str) -> CausalEnhancer:
    """Returns the model if it is a causal enhancer. `use` names what needs one, for the message if it is not."""
    if not isinstance(model, CausalEnhancer):
        examples = "pretrained/enhance or a run of train_enhance.py --preset live"
        raise UserError(f"{use} needs a causal enhancer, such as {examples}, but this model is {type(model).__name__}")
    return model


class Stream:
    """Denoises blocks (C, T) of any length. Each comes back as long as it was, and `delay_samples` late.

    `strength` is the share of the denoised signal in the output. The rest is the input.
    """

    def __init__(self, model: CausalEnhancer, rate: int, channels: int, strength: float = 1.0) -> None:
        self.model = model
        self.rate = rate
        self.channels = channels
        self.strength = strength
        self.hop = model.hop_samples(rate)
        self.delay_samples = stream_delay(model, rate)
        self.state: dict[str, Tensor] = {}
        self.waiting = np.zeros((channels, 0), np.float32)  # input that does not yet fill a hop
        self.wet = np.zeros((channels, self.hop - 1), np.float32)  # output that has not been returned yet
        self.dry = np.zeros((channels, self.delay_samples), np.float32)  # input, delayed as much as the output

    def push(self, block: np.ndarray) -> np.ndarray:
        waiting = np.concatenate([self.waiting, block], axis=1)
        whole_hops, self.waiting = np.hsplit(waiting, [waiting.shape[1] // self.hop * self.hop])
        most = self.hop * round(self.model.chunk_seconds * self.rate / self.hop)
        outputs = [self._step(whole_hops[:, start : start + most]) for start in range(0, whole_hops.shape[1], most)]

        samples = block.shape[1]
        wet, self.wet = np.hsplit(np.concatenate([self.wet, *outputs], axis=1), [samples])
        dry, self.dry = np.hsplit(np.concatenate([self.dry, block], axis=1), [samples])
        return self.strength * wet + (1 - self.strength) * dry

    def flush(self) -> np.ndarray:
        """Returns the last `delay_samples`, which the blocks so far have not brought out."""
        return self.push(np.zeros_like(self.dry))

    @torch.no_grad()
    def _step(self, audio: np.ndarray) -> np.ndarray:
        wave = torch.from_numpy(audio).to(device_of(self.model))
        return self.model.step(wave[None], self.rate, self.state)[0].cpu().numpy()


def stream_delay(model: CausalEnhancer, rate: int) -> int:
    """The model's own lag in samples, plus the longest that a sample waits for its hop to fill."""
    hop = model.hop_samples(rate)
    return model.delay_hops * hop + hop - 1
