"""Times other projects' packages on the same work: `pip install -r benchmarks/requirements.txt`.

Each function takes our own figures for a case, which give the input's size and the device, and the shortest time to
measure for. It returns the peer's figures under the same keys. The Demucs networks have random weights.
"""

import torch
import torch.nn.functional as F

from . import clocks
from .scripts import RATES, Figures, clip

SOURCES = ["drums", "bass", "other", "vocals"]
HTDEMUCS_SECONDS = 7.8  # the segment length of the released HTDemucs


def noisereduce(ours: Figures, seconds: float) -> Figures:
    """Times denoising by spectral gating, with noisereduce's defaults."""
    from noisereduce import reduce_noise

    sound = clip("enhance", ours["clip_seconds"])
    audio = sound.read()[0]
    call_seconds = clocks.mean_seconds(lambda: reduce_noise(audio, sound.rate), seconds)
    return {"inferred": ours["clip_seconds"] / call_seconds}


def htdemucs(ours: Figures, seconds: float) -> Figures:
    """Times separation by HTDemucs on one whole segment, without overlap or shifts, which is its fastest use."""
    from demucs.htdemucs import HTDemucs

    device = torch.device(ours["device"])
    model = HTDemucs(SOURCES, bottom_channels=512, dconv_mode=3, segment=HTDEMUCS_SECONDS)  # the released settings
    model.to(device).eval()
    audio = clip("separate", HTDEMUCS_SECONDS).read()
    mixture = torch.from_numpy(audio)[None].to(device)  # (1, channels, samples)
    with torch.no_grad():
        call_seconds = clocks.mean_seconds(lambda: model(mixture), seconds, fewest=1)
    return {"inferred": HTDEMUCS_SECONDS / call_seconds}


def hdemucs(ours: Figures, seconds: float) -> Figures:
    """Times a bare fp32 training step of Hybrid Demucs at our batch shape.

    The step is an L1 loss and Adam, with no data loading, augmentation, SVD penalty or EMA.
    """
    from demucs.hdemucs import HDemucs

    device = torch.device(ours["device"])
    model = HDemucs(SOURCES).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-4)
    samples = round(RATES["separate"] * ours["example_seconds"])
    stems = torch.randn(ours["batch_size"], len(SOURCES), 2, samples, device=device)

    def step() -> None:
        mixture = stems.sum(dim=1)
        F.l1_loss(model(mixture), stems).backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(clocks.WARM_UP_STEPS - 1):  # mean_seconds takes the last warm-up step itself
        step()
    step_seconds = clocks.mean_seconds(step, seconds)
    batch_seconds = ours["batch_size"] * ours["example_seconds"]
    return {"trained": batch_seconds / step_seconds, "peak_gib": clocks.peak_gib(device)}
