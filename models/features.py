"""The two pretrained listeners of singing voice conversion, alike in training and inference. Audio is mono, 16 kHz."""

import math
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F

RATE = 16000
RESTING_HZ = 200.0  # the pitch of a recording with no voiced frame


def pitch(blocks: Iterable[np.ndarray], times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pitch in Hz, from 47 to 2,093, and the confidence that it is voiced, at `times`. Unvoiced gaps are bridged."""
    import swift_f0

    stream = swift_f0.SwiftF0(threads=1).stream()
    parts = [stream.push(block, RATE) for block in blocks if len(block)]
    found = swift_f0.concat([*parts, stream.push(np.zeros(256, np.float32), RATE), stream.flush()])
    voiced = found.confidence >= 0.5
    confidence = np.interp(times, found.timestamps, found.confidence)
    if not voiced.any():
        return np.full(len(times), RESTING_HZ), confidence
    return np.exp(np.interp(times, found.timestamps[voiced], np.log(found.pitch_hz[voiced]))), confidence


class ContentEncoder:
    """One layer of a transformers encoder of waveforms, such as wav2vec 2.0, HuBERT, ContentVec or WavLM."""

    def __init__(self, name: str, layer: int, device: torch.device) -> None:
        from transformers import AutoConfig, AutoModel, logging

        logging.set_verbosity_error()  # it would list the weights of the layers that are left out
        logging.disable_progress_bar()
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if not hasattr(config, "conv_stride"):
            raise ValueError(f"a {config.model_type} does not encode waveforms, as wav2vec2, hubert and wavlm do")
        if not 1 <= layer <= config.num_hidden_layers:
            raise ValueError(f"--content_layer must be between 1 and {config.num_hidden_layers}, not {layer}")
        config.num_hidden_layers = layer
        safely = {"trust_remote_code": False, "attn_implementation": "eager"}  # a config may name a kernel on the Hub
        model, report = AutoModel.from_pretrained(
            name, config=config, dtype=torch.float32, output_loading_info=True, **safely
        )
        if missing := sorted(key for key in report["missing_keys"] if "masked_spec_embed" not in key):
            raise ValueError(f"its weights lack {missing[0]}")
        self.model, self.width, self.stride = model.to(device).eval(), config.hidden_size, math.prod(config.conv_stride)

    @torch.no_grad()
    def __call__(self, audio: np.ndarray, times: np.ndarray) -> np.ndarray:
        """(len(times), width), interpolated between the encoder's own frames."""
        frames = max(math.ceil(len(audio) / self.stride), 4)
        wave = torch.from_numpy(audio.astype(np.float32)).to(self.model.device)
        # The windows are 1.25 strides long, so this padding centres frame j on (j + 0.5) strides.
        wave = F.pad(wave, (self.stride // 8, frames * self.stride - len(audio) + self.stride // 8))
        with torch.random.fork_rng([]):  # it draws for layer drop even in eval mode
            hidden = self.model(wave[None]).last_hidden_state[0].cpu()
        places = torch.from_numpy(times * RATE / self.stride - 0.5).clamp(0, len(hidden) - 1)
        return hidden[places.floor().long()].lerp(hidden[places.ceil().long()], places.frac().float()[:, None]).numpy()
