"""mdctGAN's checkpoints: the generator in latest_net_G.pth, and the discriminators in latest_net_D.pth beside it."""

import os
import re
from pathlib import Path
from typing import Any

from ..mdctgan import MdctGAN, MdctGANConfig
from .base import Converted, Weights, as_weights, nested, read_pickle, rename

LICENCE = "mdctGAN's weights, by Shuai et al., have no known licence: ask the authors before you publish or sell them."
HUB_ID = "neoncloud/mdctGAN"
HUB_FOLDERS = [f"vctk_fintune_G4A3L3_56ngf_{factor}x" for factor in (2, 3, 4, 6)]  # for 24, 16, 12 and 8 kHz input
GENERATOR_FILE = "latest_net_G.pth"
DISCRIMINATOR_FILE = "latest_net_D.pth"

_DOWN = {"conv1": "stride", "conv2": "wide", "conv_res": "narrow"}
_UP = {"conv1": "wide.0", "conv2": "wide.1", "conv_res": "narrow"}
_RESIDUAL = {"conv_block.1": "body.0", "conv_block.5": "body.3"}
_ATTENTION = {
    "0": "qkv.0",
    "1": "qkv.1",
    "3.to_qkv": "qkv.3",
    "3.pos_emb.height": "rows",
    "3.pos_emb.width": "columns",
    "5": "out.0",
    "7": "out.2",
    "8": "out.3",
}
_GENERATOR = {
    "model.1": "coarse.0.0",
    **nested("model.4", "coarse.1", _DOWN),
    **nested("model.7", "coarse.2", _DOWN),
    **nested("model.10", "coarse.3", _DOWN),
    **nested("model.13", "coarse.4", _RESIDUAL),
    **nested("model.14", "coarse.5", _RESIDUAL),
    **nested("model.15.net.0.net", "coarse.6", _ATTENTION),
    **nested("model.15.net.1.net", "coarse.7", _ATTENTION),
    **nested("model.15.net.2.net", "coarse.8", _ATTENTION),
    **nested("model.16", "coarse.9", _RESIDUAL),
    **nested("model.17", "coarse.10", _RESIDUAL),
    **nested("model.18", "coarse.11", _UP),
    **nested("model.21", "coarse.12", _UP),
    **nested("model.24", "coarse.13", _UP),
    "model1_1.1": "fine_in.0.0",
    **nested("model1_1.4", "fine_in.1", _DOWN),
    **nested("model1_2.0", "fine_out.0", _RESIDUAL),
    **nested("model1_2.1", "fine_out.1", _RESIDUAL),
    **nested("model1_2.2", "fine_out.2", _RESIDUAL),
    **nested("model1_2.3", "fine_out.3", _UP),
    "model1_2.7": "fine_out.4",
}


def discriminator_file(generator_file: Path) -> Path | None:
    """The discriminators that were saved with a generator, if they lie beside it."""
    file = generator_file.with_name(generator_file.name.replace("net_G", "net_D"))
    return file if file != generator_file and file.is_file() else None


def named_factor(generator_file: Path) -> int | None:
    """The upsampling factor that ends the name of a generator's folder, as in _3x. Nothing else tells it."""
    folder = Path(os.path.abspath(generator_file)).parent  # not `resolve`: the Hub's cache links to files elsewhere
    match = re.search(r"_([2346])x$", folder.name)
    return int(match[1]) if match else None


def _convert_discriminators(file: Path) -> Weights:
    """The weights of a `BandwidthDiscriminator` that holds the multi-scale patch discriminator as "mdct"."""
    names = {}
    for scale in range(3):
        for layer in range(5):
            # Their scale 0 sees the smallest image. The shapes are all alike, so a wrong order would load.
            ours = f"mdct.members.{2 - scale}.layers.{layer}"
            has_norm = 1 <= layer <= 3
            names[f"scale{scale}_layer{layer}.0"] = f"{ours}.0" if has_norm else ours
    try:
        return rename(as_weights(read_pickle(file)), names)
    except ValueError as error:
        raise ValueError(f"{file.name} lies beside it, and {error}") from None


def recognises(content: dict[Any, Any]) -> bool:
    return "model1_1.1.weight" in content or "scale0_layer0.0.weight" in content


def convert(content: dict[Any, Any], file: Path) -> Converted:
    if "model1_1.1.weight" not in content:
        raise ValueError(f"it holds mdctGAN's discriminators: give {GENERATOR_FILE}, and keep this file beside it")
    factor = named_factor(file)
    if not factor:
        raise ValueError("its folder's name must end in _2x, _3x, _4x or _6x, for input at 24, 16, 12 or 8 kHz")
    theirs = as_weights(content)
    config = MdctGANConfig(
        width=len(theirs["model1_1.1.weight"]),
        head_width=theirs["model.15.net.0.net.3.pos_emb.height"].shape[-1],
        input_rate=MdctGANConfig.sample_rate // factor,
        resampler="torchaudio",
    )
    converted = Converted("bwe", MdctGAN, config, rename(theirs, _GENERATOR), LICENCE)
    if discriminators := discriminator_file(file):
        converted.parts["critic"] = _convert_discriminators(discriminators)
    return converted
