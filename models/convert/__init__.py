"""Turns the checkpoints that the papers' authors released into weights for the networks here.

    base.py      `Converted`, reading a pickle without running it, and renaming layers
    demucs.py    Hybrid Demucs and Hybrid Transformer Demucs, alone or as an ensemble
    dbaiat.py    DB-AIAT
    mdctgan.py   mdctGAN and its discriminators
    vqvae.py     the ZeroSpeech VQ-VAE
    sovits.py    so-vits-svc, which is recognised only to be refused

A file that cannot be converted raises ValueError with the reason, or KeyError with the tensor that it lacks.
"""

from pathlib import Path

from . import dbaiat, demucs, mdctgan, sovits, vqvae
from .base import Converted, read_pickle

SUFFIXES = {".th", ".pt", ".pth", ".tar", ".ckpt", ".safetensors", ".yaml"}  # extensions that `convert` accepts


def main_file(path: Path) -> Path | None:
    """The file to convert, if `path` may be one, or is a folder as the authors publish it."""
    if path.is_file():
        return path if path.suffix.lower() in SUFFIXES else None
    names = [mdctgan.GENERATOR_FILE, *(f"{name}.yaml" for name in demucs.HUB_IDS)]
    found = [path / name for name in names if (path / name).is_file()]
    return found[0] if len(found) == 1 else None


def files_read(file: Path) -> list[Path]:
    """All the files that converting `file` may read."""
    if file.suffix.lower() == ".yaml":
        return [file, *demucs.listed_files(file)]
    beside = [mdctgan.discriminator_file(file), vqvae.speakers_file(file)]
    return [file, *filter(None, beside)]


def convert(file: Path) -> Converted:
    """Recognises a released file by its content, and converts it."""
    if file.suffix.lower() in (".yaml", ".safetensors"):
        return demucs.convert(file)

    content = read_pickle(file)
    if demucs.recognises(content):
        return demucs.convert_pickled(content)
    if dbaiat.recognises(content):
        return dbaiat.convert(content)
    if mdctgan.recognises(content):
        return mdctgan.convert(content, file)
    if vqvae.recognises(content):
        return vqvae.convert(content, file)
    sovits.refuse(content)
    raise ValueError("it is not a checkpoint of Demucs, DB-AIAT, mdctGAN or the ZeroSpeech VQ-VAE")
