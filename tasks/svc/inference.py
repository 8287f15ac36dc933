"""Converting a vocal of any length to another voice. Axes: B batch, C channels, T samples, N frames."""

import itertools
import math
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Protocol, cast, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from common.audio import Blocks, Sound
from common.errors import require
from common.launch import has_bf16
from models.analysis import analyse
from models.features import ContentEncoder
from models.voices import Frames, VoiceConfig, Voices
from tasks.chunks import overlap_add
from tasks.contract import AudioModel
from tasks.inference import Job, VoiceOptions, device_of, speaker_index
from tasks.svc.cover import cover_job, gated, load_vocal_separator, open_accompaniment, stems_job
from tasks.svc.features import (
    extract_content,
    extract_tracks,
    frame_phases,
    frame_rms,
    load_encoder,
    median_f0,
    normalise,
    require_same_encoder,
)
from tasks.svc.voice import voice_files, with_voice

NO_VOICE = "a base model holds no voice: give a clip as --voice, or train one with train_svc.py"
MAX_SEMITONES = 36  # largest --transpose, up or down
OVERLAP_FRAMES = 128  # frames by which consecutive chunks overlap, which gives each chunk context
FADE_FRAMES = 16  # length of the cross-fade in the middle of that overlap
# A model's `chunk_seconds` is counted at this sample rate, whatever its own. A chunk is thus a fixed number of frames,
# as the overlap is.
_CHUNK_REFERENCE_RATE = 44100
_FRAMES_PER_SEED = 64  # frames of noise that `noise_at` draws from each seed


class VoiceConverter(AudioModel, Protocol):
    """What singing voice conversion asks of a network."""

    @property
    def config(self) -> VoiceConfig: ...

    @property
    def voices(self) -> Voices:
        """Each singer's median F0 and stored content frames."""

    @property
    def hop(self) -> int:
        """Samples between frames."""

    def infer(self, frames: Frames) -> Tensor:
        """The features of models/voices.py to (B, 3, N * hop): the voice, its harmonic part and its noise part."""

    def singer_axes(self) -> dict[str, int]:
        """For --init_from only: the name of each tensor that holds one slice per singer, and the axis."""

    def __hash__(self) -> int: ...  # it comes with nn.Module


@runtime_checkable
class PredictsPitch(Protocol):
    """What --auto_f0 asks of a `VoiceConverter`. Its `infer` also takes the keyword `noise_scale`."""

    def own_f0(self, frames: Frames) -> Tensor:
        """The F0 in Hz, (B, N), at which the singer would say this content."""


CONTRACT = VoiceConverter


@dataclass(kw_only=True)
class Options(VoiceOptions):
    """Singing voice conversion."""

    # files or folders with about 20 s of one person singing or speaking, in whose voice a base model such as
    # pretrained/svc then sings; clone a voice only with its owner's consent
    voice: list[Path] = field(default_factory=list)
    # pitch shift in semitones; or whole octaves into the singer's range, which auto chooses for each input and
    # auto_all once for all inputs
    transpose: str = "0"
    # weight of kNN-VC matching, from 0 to 1; higher sounds more like the singer and is less intelligible
    # (default: the model's own setting)
    blend: float | None = None
    auto_f0: bool = False  # paper preset: let the model predict F0; meant for speech, as it detunes a song
    noise_scale: float | None = None  # paper preset: sampling temperature of the prior (default: 0.4)
    content_model: str | None = None  # Hub id or folder of the model's content encoder, if it has moved
    # silence the vocal wherever it is this many dB below the singing, so that bleed in the rests is not sung;
    # 0 turns the gate off (default: 30 with --separator, and otherwise off)
    gate: float | None = None
    # checkpoint of a music separator, with which each input is a song whose vocal is replaced; separation's flags apply
    separator: str | None = None
    accompaniment: Path | None = None  # backing track to mix each converted vocal with; both start together
    keep_parts: bool = False  # for a cover: write a folder with the cover, both vocals and the accompaniment

    def helper_tasks(self) -> list[str]:
        return ["separate"] if self.separator else []


def whole_octaves(from_hertz: float, to_hertz: float) -> int:
    """The multiple of 12 semitones that is nearest to this interval."""
    return 12 * round(math.log2(to_hertz / from_hertz))


@lru_cache(maxsize=1)  # programs make a job for each singer or transposition
def encoder_of(model: VoiceConverter, new_name: str | None = None) -> ContentEncoder:
    """Loads the speech encoder that a model was trained with. `new_name` is its place, if it has moved."""
    device = device_of(model)
    encoder = load_encoder(model.config, new_name or model.config.content_model, device, has_bf16(device))
    require_same_encoder(encoder, model.config)
    return encoder


class AnalysedVocal:
    """A source vocal, ready to be converted to any of a model's singers.

    Its level, F0 and loudness are measured once, over the whole recording. Content features are much larger, so they
    are extracted chunk by chunk during conversion.
    """

    def __init__(self, model: VoiceConverter, encoder: ContentEncoder, sound: Sound) -> None:
        mono = sound.to(model.config.sample_rate, 1)
        require(mono.stats.samples, "it is shorter than one sample at the model's rate")
        self.model = model
        self.encoder = encoder
        self.source = mono
        self.sound, self.gain = normalise(mono)  # the gain is divided out of the result again
        self.tracks = extract_tracks(self.sound, model.hop)

    def octaves_to(self, singer: int) -> int:
        """The transposition in semitones, a multiple of 12, that brings the median F0 nearest to the singer's."""
        return whole_octaves(median_f0(self.tracks), self.model.voices.median_f0[singer].item())

    def convert(
        self,
        singer: int,
        semitones: float = 0,
        blend: float | None = None,
        auto_f0: bool = False,
        parts: bool = False,
        **options: float,
    ) -> Sound:
        """The vocal in the singer's voice, transposed by `semitones`, with the source's loudness envelope.

        `blend` is the weight of kNN-VC matching, by default the model's own. `auto_f0` replaces the source's F0 with
        the model's prediction. `parts` adds the harmonic and the noise part as two more channels. `options` go to the
        model's `infer`.
        """
        model = self.model
        hop = model.hop
        rate = self.sound.rate
        channels = 3 if parts else 1
        blend_weight = model.config.blend if blend is None else blend
        chunk_frames = round(model.chunk_seconds * _CHUNK_REFERENCE_RATE / hop)

        def blocks() -> Blocks:
            total_frames = len(self.tracks["f0"])
            pitch = _OutputPitch(total_frames, semitones, hop / rate)
            regular_starts = itertools.count(0, chunk_frames - OVERLAP_FRAMES)

            @torch.no_grad()
            def process(chunks: np.ndarray) -> np.ndarray:
                """The next chunk of the source (1, 1, T) to its conversion (1, channels, T)."""
                audio = chunks[0, 0]
                # Chunks come in order at a regular step, except that the last is moved back to end with the recording.
                num_frames = math.ceil(len(audio) / hop)
                start = min(next(regular_starts), total_frames - num_frames)
                span = slice(start, start + num_frames)

                frames = self._chunk_features(audio, span, singer, blend_weight)
                f0 = cast(PredictsPitch, model).own_f0(frames)[0].cpu().numpy() if auto_f0 else self.tracks["f0"][span]
                output_f0, output_phase = pitch.advance(span, f0)
                frames["f0"] = self._as_batch(output_f0)
                frames["phase"] = self._as_batch(output_phase)

                output = model.infer(frames, **options)[0, :channels].float().cpu().numpy()
                output = match_loudness(output, self.tracks["loudness"][span], hop)
                return output[None, :, : len(audio)] / np.float32(self.gain)

            return overlap_add(
                self.sound.blocks(),
                process,
                chunk_frames * hop,
                OVERLAP_FRAMES * hop,
                fade=FADE_FRAMES * hop,
                align=hop,
            )

        return Sound(rate, channels, blocks)

    def _chunk_features(self, audio: np.ndarray, span: slice, singer: int, blend_weight: float) -> Frames:
        """The model's input for the chunk `audio` (T,) at the frames `span`, with the source's F0 and no phase yet."""
        hop = self.model.hop
        content = extract_content(audio, self.sound.rate, hop, self.encoder)  # (N, width)
        frames = {name: self._as_batch(track[span]) for name, track in self.tracks.items()}
        frames["content"] = self.model.voices.blend(self._as_batch(content), singer, blend_weight)
        frames["noise"] = self._as_batch(noise_at(span.start, len(content), hop))
        if points := self.model.config.envelope_points:
            f0, voicing = self.tracks["f0"][span], self.tracks["voicing"][span]
            envelope, _ = analyse(audio, f0, voicing, self.sound.rate, hop, points)
            frames["envelope"] = self._as_batch(envelope.numpy())
        frames["singer"] = torch.tensor([singer], device=device_of(self.model))
        return frames

    def _as_batch(self, array: np.ndarray) -> Tensor:
        """An array as a batch of one on the model's device."""
        return torch.from_numpy(array).to(device_of(self.model))[None]


class _OutputPitch:
    """The F0 and phase of a converted vocal, filled in chunk by chunk.

    A frame keeps the F0 that the first chunk to cover it gave it, and each chunk takes up the phase of the one before.
    Chunks therefore agree where they overlap, and their harmonics do not cancel in the cross-fade.
    """

    def __init__(self, total_frames: int, semitones: float, frame_seconds: float) -> None:
        self.pitch_ratio = 2 ** (semitones / 12)
        self.frame_seconds = frame_seconds
        self.f0 = np.zeros(total_frames, np.float32)
        self.phase = np.zeros(total_frames, np.float64)
        self.filled_frames = 0

    def advance(self, span: slice, f0: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Takes the next chunk's untransposed F0 (N,), and returns the F0 and the phase to synthesise, each (N,)."""
        new_f0 = f0[self.filled_frames - span.start :]
        self.f0[self.filled_frames : span.stop] = new_f0 * self.pitch_ratio
        self.filled_frames = span.stop
        self.phase[span] = frame_phases(self.f0[span], self.phase[span.start], self.frame_seconds)
        return self.f0[span].copy(), self.phase[span].astype(np.float32)


def noise_at(first: int, frames: int, hop: int) -> np.ndarray:
    """White noise (frames * hop,) from the frame `first` on.

    It depends on the position alone, so that chunks get the same noise where they overlap.
    """
    first_seed, skipped_frames = divmod(first, _FRAMES_PER_SEED)
    last_seed = (first + frames) // _FRAMES_PER_SEED
    pieces = [
        np.random.default_rng(seed).standard_normal(_FRAMES_PER_SEED * hop, np.float32)
        for seed in range(first_seed, last_seed + 1)
    ]
    start = skipped_frames * hop
    return np.concatenate(pieces)[start : start + frames * hop]


def match_loudness(audio: np.ndarray, target_rms: np.ndarray, hop: int) -> np.ndarray:
    """Applies one smooth gain to all channels of (C, T), so that the first follows `target_rms` (N,).

    The gain is at most +20 dB.
    """

    def smoothed_power(rms: np.ndarray) -> np.ndarray:
        window = np.hanning(7)[1:-1]  # five frames, without the zeros at the ends
        return np.convolve(np.pad(np.square(rms), 2, "edge"), window, "valid")

    actual_rms = frame_rms([audio[:1]], hop)
    power_ratio = smoothed_power(target_rms) / (smoothed_power(actual_rms) + 1e-20)
    frame_gains = np.sqrt(np.minimum(power_ratio, 100))
    sample_gains = np.interp(np.arange(audio.shape[1]) / hop, np.arange(len(frame_gains)), frame_gains)
    return audio * sample_gains.astype(np.float32)


def parse_conversion_flags(text: str, blend: float | None) -> float | None:
    """Checks --transpose (`text`) and --blend, and returns the transposition in semitones, or None for `auto`."""
    require(blend is None or 0 <= blend <= 1, "--blend must be between 0 and 1")
    if text == "auto":
        return None
    try:
        semitones = float(text)
    except ValueError:
        semitones = math.nan  # which fails the check below
    limits = f"a number of semitones from -{MAX_SEMITONES} to {MAX_SEMITONES}"
    require(
        abs(semitones) <= MAX_SEMITONES, f"--transpose takes auto or {limits} (infer.py also auto_all), not {text!r}"
    )
    return semitones


def _check_cover_flags(semitones: float | None, args: Options) -> None:
    """Refuses what would put the new vocal out of tune with the accompaniment, which is left as it is."""
    require(not (args.separator and args.accompaniment), "give --separator for a song, or --accompaniment for a vocal")
    flag = "--separator" if args.separator else "--accompaniment"
    problem = f"--transpose {args.transpose} would take the vocal out of the song's key"
    require(semitones is None or semitones % 12 == 0, f"{problem}: with {flag}, give auto or a multiple of 12")
    require(not args.auto_f0, f"--auto_f0 would take the vocal out of the song's key: drop it, or {flag}")
    require(args.transpose != "auto_all", f"with {flag}, use --transpose auto, which decides once for each song")


def make_job(model: VoiceConverter, args: Options) -> Job:
    """Checks the singing flags, and builds the job that converts each input to the voice of --speaker or --voice."""
    decides_once = args.transpose == "auto_all"
    semitones = parse_conversion_flags("auto" if decides_once else args.transpose, args.blend)  # None for auto
    clips = voice_files(args.voice or [])
    require(not (clips and args.speaker), "--voice and --speaker each name the voice to sing in: give only one")
    require(clips or model.config.singers, NO_VOICE)
    singer = 0 if clips else speaker_index(model.config.singers, args.speaker)
    if args.auto_f0 or args.noise_scale is not None:
        require(isinstance(model, PredictsPitch), "--auto_f0 and --noise_scale need a paper model")
    options = {}
    if args.noise_scale is not None:
        require(0 <= args.noise_scale <= 2, "--noise_scale must be between 0 and 2")
        options["noise_scale"] = args.noise_scale
    if args.auto_f0:
        require(semitones is not None, "--auto_f0 already moves into the singer's range: drop auto")
    if args.gate is not None:
        require(0 <= args.gate <= 120, f"--gate is in dB below the singing, from 0 to 120, not {args.gate:g}")
    if args.separator or args.accompaniment:
        _check_cover_flags(semitones, args)
    else:
        require(not args.keep_parts, "--keep_parts keeps the parts of a cover: add --separator or --accompaniment")

    backing = open_accompaniment(args.accompaniment) if args.accompaniment else None
    separate_vocal = load_vocal_separator(args.separator, str(device_of(model)), args) if args.separator else None
    encoder = encoder_of(model, args.content_model)
    if clips:
        model = with_voice(model, encoder, clips)
    singer_f0 = model.voices.median_f0[singer].item()
    surveyed_f0: list[np.ndarray] = []  # for auto_all: the F0 of each input's voiced frames

    def choose_octaves(source_f0: float) -> int:
        shift = whole_octaves(source_f0, singer_f0)
        if not args.quiet:
            tqdm.write(
                f"Median pitch {source_f0:.0f} Hz, and {singer_f0:.0f} Hz in the singer: transposing by {shift:+}."
            )
        return shift

    @cache
    def shared_octaves() -> int:
        return choose_octaves(float(np.median(np.concatenate(surveyed_f0))))

    def convert(sound: Sound) -> Sound:
        vocal = AnalysedVocal(model, encoder, sound)
        shift = semitones
        if shift is None:
            shift = shared_octaves() if surveyed_f0 else choose_octaves(median_f0(vocal.tracks))
        return vocal.convert(singer, shift, args.blend, args.auto_f0, parts=False, **options)

    def survey(sound: Sound) -> None:
        tracks = AnalysedVocal(model, encoder, gated(sound, args.gate)).tracks
        if (is_voiced := tracks["voicing"] >= 0.5).any():
            surveyed_f0.append(tracks["f0"][is_voiced])

    if separate_vocal:
        job = cover_job(separate_vocal, convert, args.gate, args.keep_parts)
    elif backing:
        job = stems_job(backing, convert, args.gate, args.keep_parts)
    else:
        job = Job(lambda sound: convert(gated(sound, args.gate)), survey=survey if decides_once else None)
    return replace(job, reads=[*clips, args.accompaniment] if args.accompaniment else clips)
