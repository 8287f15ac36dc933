"""How release 0.1.0 found and decoded audio. A run that it began resumes only on the very same samples and split.

Nothing else uses these rules. Elsewhere in this folder, `legacy` marks what they leave out.
"""

import io
import json
from collections.abc import Iterator
from pathlib import Path

import av

from ..audio import BLOCK, Sound, promised_seconds
from ..audio.decoding import check_format, finite_blocks, frame_samples, open_container
from ..errors import UserError, as_user_error, require
from ..flags import DataArgs, TrainArgs

LEGACY_EXTENSIONS = {
    *(".wav", ".wave", ".rf64", ".w64", ".flac", ".aif", ".aiff", ".aifc", ".au", ".caf", ".sph", ".wv", ".amr"),
    *(".mp3", ".m4a", ".aac", ".ogg", ".oga", ".opus", ".wma", ".mp4", ".mov", ".mkv", ".mka", ".webm"),
}


def _version_of_run(args: TrainArgs) -> int:
    """The --data_version that the run being resumed has recorded, or the newest for a new run."""
    folders = [args.resume_from.parent.parent] if args.resume_from else []
    for folder in [*folders, args.output_dir]:
        if (folder / "run.json").is_file() and any(folder.glob("checkpoints/*.pt")):
            with as_user_error(f"{folder / 'run.json'} is damaged"):
                return json.loads((folder / "run.json").read_bytes())["flags"].get("data_version") or 1
    return 2


def is_legacy(args: DataArgs) -> bool:
    """Whether the audio is for a run that follows the rules of 0.1.0. Sets --data_version, for the run to record."""
    if not isinstance(args, TrainArgs):
        return False
    if args.data_version is None:
        args.data_version = _version_of_run(args)
    return args.data_version == 1


def _frames(file: Path | bytes) -> Iterator[av.AudioFrame]:
    """The first audio track without its gaps. Any bad packet or change of format is an error."""
    with open_container(file) as container:
        container.streams.audio[0].codec_context.thread_count = 1
        to_float = av.AudioResampler(format="flt", frame_size=BLOCK, threads=1)
        promised = 0 if container.format.name.startswith("mov") else promised_seconds(container, 0)
        seconds = 0.0
        for frame in container.decode(audio=0):
            seconds += frame.samples / frame.sample_rate
            yield from to_float.resample(frame)
        yield from to_float.resample(None)
        require(seconds > promised - 0.1, f"it is truncated, to {seconds:.1f} of {promised:.1f} s")


def _require_outer_size(file: Path | bytes) -> None:
    """Refuses a RIFF file that is shorter than its outer size, even if all its samples are there."""
    with io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as stream:
        header = stream.read(8)
        size = stream.seek(0, io.SEEK_END)
    stated_size = int.from_bytes(header[4:], "little")
    is_cut = header.startswith(b"RIFF") and size + 64 < stated_size < 0x7F000000
    require(not is_cut, f"it is truncated, to {size} of {stated_size + 8} bytes")


def open_legacy_sound(file: Path | bytes) -> Sound:
    """Opens a file as 0.1.0 did. Opening or reading it raises `UserError` if that release refused it."""
    first_frame = next(_frames(file), None)
    if first_frame is None:
        raise UserError("it holds no samples")
    _require_outer_size(file)
    check_format(first_frame.sample_rate, first_frame.layout.nb_channels)
    return Sound(
        first_frame.sample_rate,
        first_frame.layout.nb_channels,
        lambda: finite_blocks(map(frame_samples, _frames(file))),
    )
