"""The pretrained feature extractors of singing voice conversion: an F0 tracker and a content encoder.

Training and inference use the same two. Audio is mono at 16 kHz, and `times` are the frame centres in seconds.
"""

import hashlib
import math
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

RATE = 16000  # the sample rate that both extractors read, in Hz
RESTING_HZ = 200.0  # the F0 given to a recording that has no voiced frame


def pitch(blocks: Iterable[np.ndarray], times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Tracks F0 with SwiftF0 through consecutive blocks of one recording.

    Returns F0 in Hz, from 47 to 2,093, and the voicing confidence, from 0 to 1, each (len(times),). Across unvoiced
    gaps, F0 is interpolated on a log scale.
    """
    import swift_f0

    stream = swift_f0.SwiftF0(threads=torch.get_num_threads()).stream()
    results = [stream.push(block, RATE) for block in blocks if len(block)]
    results.append(stream.push(np.zeros(256, np.float32), RATE))  # so that even an empty recording has a frame
    results.append(stream.flush())
    track = swift_f0.concat(results)

    confidence = np.interp(times, track.timestamps, track.confidence)
    voiced = track.confidence >= 0.5
    if not voiced.any():
        return np.full(len(times), RESTING_HZ), confidence
    log_f0 = np.interp(times, track.timestamps[voiced], np.log(track.pitch_hz[voiced]))
    return np.exp(log_f0), confidence


class _ChannelsLastConv(nn.Module):
    """An unpadded `Conv1d` as one matrix product, with the channels last in memory. A CPU runs that much faster."""

    def __init__(self, conv: nn.Conv1d) -> None:
        super().__init__()
        (self.kernel_size,) = conv.kernel_size
        (self.stride,) = conv.stride
        self.weight = nn.Parameter(conv.weight.mT.flatten(1))
        self.bias = conv.bias

    def forward(self, x: Tensor) -> Tensor:
        windows = x.mT.unfold(1, self.kernel_size, self.stride).mT.flatten(2)  # (B, frames, kernel_size * channels)
        return F.linear(windows, self.weight, self.bias).mT


class _ChannelsLastNorm(nn.Sequential):
    """Gives a `GroupNorm` four axes, for which alone it keeps the channels last."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x[:, :, None])[:, :, 0]


def _keep_channels_last(encoder: nn.Module) -> None:
    """Replaces layers of an encoder's convolutional front end by ones that compute the same."""
    for layer in encoder.get_submodule("feature_extractor.conv_layers").children():
        for name, part in list(layer.named_children()):
            if isinstance(part, nn.Conv1d):
                layer.add_module(name, _ChannelsLastConv(part))
            elif isinstance(part, nn.GroupNorm):
                layer.add_module(name, _ChannelsLastNorm(part))


def _fingerprint(encoder: nn.Module) -> str:
    """A hash of the first row of each weight matrix. It ignores their names, which transformers may change."""
    rows = sorted(weight[0].detach().numpy().tobytes() for weight in encoder.parameters() if weight.ndim == 2)
    return hashlib.sha256(b"".join(rows)).hexdigest()[:16]


class ContentEncoder:
    """Extracts content features from one layer of a speech encoder: wav2vec 2.0, HuBERT, ContentVec, WavLM and so on.

    `name` is the Hub id or the folder of a transformers model. `layer` counts from 1, and later layers are not loaded.
    `bf16` computes in bfloat16, whose rounding lies about 36 dB under the features.
    """

    def __init__(self, name: str, layer: int, device: torch.device, bf16: bool = False) -> None:
        from transformers import AutoConfig, AutoModel, logging

        logging.set_verbosity_error()  # transformers would list the weights of every layer that is left out
        logging.disable_progress_bar()
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if not hasattr(config, "conv_stride"):
            raise ValueError(f"a {config.model_type} does not encode waveforms, as wav2vec2, hubert and wavlm do")
        if not 1 <= layer <= config.num_hidden_layers:
            raise ValueError(f"--content_layer must be between 1 and {config.num_hidden_layers}, not {layer}")
        config.num_hidden_layers = layer

        model, loading_info = AutoModel.from_pretrained(
            name,
            config=config,
            dtype=torch.float32,
            output_loading_info=True,
            trust_remote_code=False,
            attn_implementation="eager",  # otherwise a config could name an attention kernel to run from the Hub
        )
        # Only pretraining uses the mask embedding, so a checkpoint may lack it.
        missing = sorted(key for key in loading_info["missing_keys"] if "masked_spec_embed" not in key)
        if missing:
            raise ValueError(f"its weights lack {missing[0]}")

        self.digest = _fingerprint(model)
        if device.type == "cpu":
            _keep_channels_last(model)
        # A narrow encoder is quick anyway, and AMX processors get bf16 convolutions of few channels wrong.
        self.dtype = torch.bfloat16 if bf16 and config.hidden_size >= 512 else torch.float32
        self.model = model.to(device, self.dtype).eval()
        self.width = config.hidden_size
        self.stride = math.prod(config.conv_stride)  # samples between the encoder's frames

    @torch.no_grad()
    def __call__(self, audio: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Encodes (samples,) to features (len(times), width), interpolated between the encoder's own frames."""
        frames = max(math.ceil(len(audio) / self.stride), 4)
        if self.dtype == torch.bfloat16:  # a CPU compiles its bf16 kernels for each new length, and keeps them
            frames += -frames % 16
        wave = torch.from_numpy(audio.astype(np.float32)).to(self.model.device, self.dtype)
        # The receptive field is 1.25 strides long, so this padding centres frame j on (j + 0.5) strides.
        margin = self.stride // 8
        wave = F.pad(wave, (margin, frames * self.stride - len(audio) + margin))
        with torch.random.fork_rng([]):  # the encoder draws random numbers for LayerDrop even in eval mode
            hidden = self.model(wave[None]).last_hidden_state[0].float().cpu()

        positions = torch.from_numpy(times * RATE / self.stride - 0.5).clamp(0, len(hidden) - 1)
        before = hidden[positions.floor().long()]
        after = hidden[positions.ceil().long()]
        return before.lerp(after, positions.frac().float()[:, None]).numpy()
