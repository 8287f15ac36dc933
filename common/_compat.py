"""Keeps the names of earlier releases importable. Nothing in this project uses them, so nobody needs to read this.

Old names are resolved only when they are asked for, and mypy does not see them.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# For each old module, where its names went: "module:name", "module" for the same name, or ":name" for a new name
# in the default module. "*" gives that default, which is otherwise the old module itself.
# "module:MODULE" is that module.
MOVED: dict[str, dict[str, str]] = {
    "common.audio": {"fit": ":pad_or_trim"},
    "common.augment": {
        "*": "tasks.separate.augment",
        "stretch": ":time_stretch",
        "replay": ":change_speed",
        "colours": ":random_eq",
        "widened": ":widen_stereo",
    },
    "common.averages": {"*": "common.optim", "swapped": ":using_weights", "Average": ":EMA"},
    "common.bandwidth": {
        "*": "common.degrade.bandwidth",
        "KEEP": ":PASSBAND_SHARE",
        "USUAL": ":COMMON_BANDWIDTHS",
        "LOWEST": ":MIN_BANDWIDTH",
        "STEP": ":RESOLUTION_HZ",
        "random_filter": "common.degrade:sample_lowpass",
        "filtered": "common.degrade:apply_lowpass",
        "low_pass": "tasks._legacy",
    },
    "common.cache": {
        "*": "common.data.cache",
        "rows": ":decoded_rows",
        "cache": ":cache_recordings",
    },
    "common.checkpoint": {
        "MOST_PARAMETERS": ":MAX_PARAMETERS",
        "downloaded": ":download_once",
        "imported": ":import_weights",
    },
    "common.composite": {
        "*": "tasks.enhance.composite",
        "EPSILON": "common.metrics.waveform",
        "frames": "common.metrics.waveform:windowed_frames",
        "segmental_snr": "common.metrics.waveform",
        "lowest_mean": ":trimmed_mean",
        "scores": ":composite_scores",
    },
    "common.data": {
        "*": "common.data.loading",
        "ENOUGH": "common.data.splits:MIN_COUNT_TO_HOLD_OUT",
        "Check": "common.data.items",
        "voices_of": ":speaker_names",
        "audible": "common.data.items:reject_silence",
        "verdicts": ":cached_rejections",
        "decode": ":cache_items",
        "size": ":describe_size",
        "hold_out": "common.data.splits",
        "heads": "common.data.items:first_seconds",
    },
    "common.demo": {"level": ":with_rms"},
    "common.files": {"replacing": ":atomic_write"},
    "common.flags": {"peek": ":peek_flag"},
    "common.gan": {
        "Verdicts": ":DiscriminatorOutputs",
        "halves": ":split_real_fake",
        "critic_loss": ":discriminator_loss",
        "fool_loss": ":generator_loss",
    },
    "common.hub": {"reported": "common.errors:as_user_error"},
    "common.inference": {
        "*": "tasks.arrays",
        "QUIET": "common.audio:SILENCE_RMS",
        "call": ":infer_array",
        "call_on_channels": ":infer_channels",
        "at_model_rate": ":to_model_rate",
        "top_band_gain": "tasks.enhance.inference",
        "enhance": "tasks.enhance.inference",
        "check_separation": "tasks.separate.inference",
        "separate": "tasks.separate.inference",
        "two_stems": "tasks.separate.inference",
        "is_full_band": "tasks.bwe.inference",
        "extend": "tasks.bwe.inference",
    },
    "common.journal": {"*": "common.run.logger", "SAMPLE_SECONDS": "common.run.samples", "Journal": ":RunLogger"},
    "common.judges": {
        "*": "common.metrics.voice",
        "RATE": ":SCORING_RATE",
        "Recogniser": "tasks._legacy",
        "Listening": "tasks._legacy",
        "cepstra": ":mel_cepstra",
        "VoiceJudge": ":GmmSpeakerClassifier",
        "UnitJudge": "tasks.vqvae.scoring:UnitSpeakerClassifier",
    },
    "common.layouts": {
        "*": "tasks.enhance.dataset",
        "SLACK_SECONDS": "common.data.items",
        "MUSDB_VALIDATION": "tasks.separate.dataset",
        "require_stems": "tasks.separate.dataset",
        "mark_musdb_validation": "tasks.separate.dataset",
        "refuse_noisy": ":require_clean_only",
        "unequal": "common.data.items:describe_unequal_lengths",
        "misaligned": ":describe_misalignment",
        "check_lengths": "common.data.items:reject_unequal_lengths",
        "check_pair": ":reject_bad_pair",
    },
    "common.metrics": {
        "*": "common.metrics.scores",
        "PESQ_SECONDS": "common.metrics.waveform",
        "VARIANTS": "common.metrics.variants",
        "decibels": "common.metrics.waveform:ratio_db",
        "speech_scores": "tasks.enhance.scoring",
        "stem_scores": "tasks.separate.scoring",
        "museval_scores": "tasks.separate.scoring",
        "museval_medians": "tasks.separate.scoring",
        "power_spectrum": "tasks.bwe.scoring",
        "bandwidth_scores": "tasks.bwe.scoring",
    },
    "common.mixing": {
        "*": "common.degrade",
        "KNOTS": ":EQ_POINTS",
        "ROWS": ":NOISE_OFFSETS",
        "octaves": ":eq_weights",
        "octaves_on": ":eq_weights_on",
        "knots": ":sample_eq",
        "gains": ":eq_response",
        "normal_rows": ":white_noise_table",
        "white": ":white_noise_spectrum",
        "played_in": ":speed_perturb",
        "fast_size": ":fast_fft_size",
        "crop_to_play": ":crop_for_speed",
        "looped": "tasks.enhance.mixing:looped_crop",
        "levels_of": ":spectrum_rms",
        "scaled": ":normalise_rms",
        "waves_of": ":to_waveform",
        "alone": ":apply_to_one",
        "noises": "tasks.enhance.mixing:noise_spectra",
        "mixtures": "tasks.enhance.mixing:mix_batch",
        "Mixer": "tasks.enhance.mixing",
        "colour": "tasks._legacy",
        "rms": "tasks._legacy",
        "unit": "tasks._legacy",
        "respeed": "tasks._legacy",
    },
    "common.quantise": {
        "*": "common.packing",
        "MIN_BITS": "tasks.separate.quantise",
        "FIRST_BITS": "tasks.separate.quantise:INITIAL_BITS",
        "MEGABYTE": "tasks.separate.svd",
        "CONVOLUTIONS": "tasks.separate.svd",
        "Method": "tasks.separate.svd:SvdMethod",
        "sketched_direction": "tasks.separate.svd:randomised_singular_vector",
        "top_singular_value": "tasks.separate.svd",
        "svd_penalty": "tasks.separate.svd",
        "grouped": ":to_groups",
        "ungrouped": ":from_groups",
        "encode": ":quantise",
        "decode": ":dequantise",
        "Quantiser": "tasks.separate.quantise",
    },
    "common.report": {
        "*": "common.run.report",
        "TASKS": "common.run.summary",
        "About": "common.run.summary:RunSummary",
        "plain": "common.run.card:escape_markdown",
        "indented": "common.run.card",
        "model_card": "common.run.card",
        "embedded": "common.run.figures:data_url",
        "new_axes": "common.run.figures",
        "picture": "common.run.figures:figure_html",
        "curves": "common.run.figures",
        "players": "common.run.figures",
    },
    "common.run": {"*": "common.run.core", "MOST_BAD_STEPS": ":MAX_BAD_STEPS"},
    "common.sampler": {"*": "common.data.sampler", "MOST_REPEATS": ":MAX_REPEATS", "shuffled": ":epoch_order"},
    "common.singing": {
        "*": "tasks.svc.features",
        "EAR_RATE": ":FEATURE_RATE",
        "LEVEL": ":TARGET_RMS",
        "OVERLAP_FRAMES": "tasks.svc.inference",
        "FADE_FRAMES": "tasks.svc.inference",
        "MOST_SEMITONES": "tasks.svc.job:MAX_SEMITONES",
        "Ears": "tasks._legacy",
        "level_gain": ":normalising_gain",
        "levelled": ":with_gain",
        "loudness": ":frame_rms",
        "follow": ":extract_f0_and_loudness",
        "content_of": ":extract_content",
        "phases": ":frame_phases",
        "white_noise": "tasks.svc.inference:noise_at",
        "check_flags": "tasks.svc.job:parse_conversion_flags",
        "Vocal": "tasks._legacy",
        "with_loudness": "tasks.svc.inference:match_loudness",
    },
    "common.singing_scores": {"*": "tasks.svc.scoring", "pictures": ":validation_figures"},
    "common.sources": {
        "*": "common.data.sources",
        "SPLITS": "common.data.layouts",
        "SPLIT_FOLDER": "common.data.layouts",
        "VOICEBANK_FOLDER": "common.data.layouts",
        "PLACES": "common.data.layouts",
        "place_speech": "common.data.layouts",
        "place_pair": "common.data.layouts",
        "place_stem": "common.data.layouts",
    },
    "common.state": {
        "*": "common.run.state",
        "kept": ":list_checkpoints",
        "path_of": ":checkpoint_path",
        "newest": ":read_newest",
        "part_of": ":stored_part",
    },
    "common.takes": {
        "*": "tasks.svc.dataset",
        "LONGEST": ":MAX_PHRASE_SECONDS",
        "SHORTEST": ":MIN_PHRASE_SECONDS",
        "MARGIN": ":MARGIN_SECONDS",
        "SILENT": ":SILENCE_SHARE",
        "phrases": ":split_on_silence",
        "heard": ":read_normalised",
        "Frames": ":CachedFeatures",
        "key": ":feature_key",
        "extract": ":cache_features",
        "spread_sample": ":sample_content_frames",
    },
    "common.units": {
        "*": "tasks.vqvae.inference",
        "loudness": ":integrated_lufs",
        "in_chunks": ":process_in_chunks",
        "speaker_index": "tasks.base",
        "write_units": "tasks.job",
        "usage": "tasks.vqvae.scoring:unit_statistics",
    },
    "api": {"import_script": "tasks._legacy", "infer": "infer:MODULE", "sounds": "common.audio:MODULE"},
    "infer": {
        "plan": ":plan_outputs",
        "with_bar": "tasks.job:with_progress_bar",
        "Job": "tasks.job",
        "enhance_job": "tasks.enhance.inference",
        "separate_job": "tasks.separate.inference",
        "bwe_job": "tasks.bwe.inference",
        "vqvae_job": "tasks.vqvae.inference",
        "ears_of": "tasks.svc.job:cached_extractors",
        "svc_job": "tasks.svc.job",
        "JOBS": "tasks._legacy",
        "TASK_FLAGS": "tasks._legacy",
        "make_job": "tasks",
        "load_model": "common.checkpoint",
        "models": "models:MODULE",
        "units": "common.units:MODULE",
        "inference": "common.inference:MODULE",
        "singing": "common.singing:MODULE",
    },
    "models.source_filter": {
        "triangles": "models.synthesiser",
        "minimum_phase": "models.synthesiser",
        "pulses": "models.synthesiser",
    },
    "score": {
        "JUDGE_FILES": "common.metrics.voice:MAX_REFERENCE_FILES",
        "Test": "tasks._legacy",
        "enhance_test": "tasks._legacy",
        "separate_test": "tasks._legacy",
        "bwe_test": "tasks._legacy",
        "real_speech": "common.metrics.voice:reference_audio",
        "vqvae_test": "tasks._legacy",
        "svc_test": "tasks._legacy",
        "TESTS": "tasks._legacy",
        "print_table": "tasks._legacy",
    },
    "train_bwe": {
        "FAMILIES": ":DISCRIMINATORS",
        "has_treble": ":reject_narrow_band",
        "draw_example": ":sample_example",
        "band_pairs": ":make_pairs",
        "band_example": "tasks._legacy",
        "extender_views": ":extender_outputs",
        "mdctgan_views": ":mdctgan_outputs",
        "critic_inputs": ":discriminator_inputs",
    },
    "train_enhance": {"masker_loss": ":band_split_loss", "dbaiat_loss": ":complex_and_magnitude_loss"},
    "train_separate": {
        "import_bundle": "tasks.released:resolve_checkpoint",
        "penalty": ":sampled_svd_penalty",
        "separated": "tasks.separate.validation:separate_track",
        "test": ":score_test_songs",
    },
    "train_svc": {
        "sung_example": ":make_example",
        "disguised": ":perturb_content",
        "pooling": ":filterbank",
        "band_levels": ":log_bands",
        "source_filter_losses": ":spectrum_and_envelope_losses",
        "sovits_losses": ":cvae_losses",
        "rebuilt": "tasks.svc.training:resynthesise",
        "prepare": ":load_model_and_data",
    },
    "train_vqvae": {
        "liftered_cosines": ":liftered_dct",
        "fsq_losses": ":spectral_losses",
        "vqvae_losses": ":autoregressive_losses",
    },
}
# For each old function whose parameters were renamed, their old and new names. A function that gets pickled, such as
# a preset's loss, must be renamed too: pickle refuses one that is not the very object found under its name.
RENAMED_PARAMETERS: dict[str, dict[str, str]] = {
    "common.augment.stretch": {"size": "n_fft"},
    "common.gan.halves": {"verdicts": "outputs"},
    "common.mixing.noises": {"drawn": "params"},
    "common.mixing.mixtures": {"drawn": "params"},
    "common.singing.follow": {"ears": "extractors"},
    "common.singing.content_of": {"ears": "extractors"},
    "common.singing.with_loudness": {"sung": "audio", "wanted": "target_rms"},
    "common.singing_scores.pitch_scores": {"sung": "converted"},
    "common.singing_scores.mel_distance": {"sung": "converted"},
    "common.takes.extract": {"ears": "extractors"},
    "train_bwe.band_pairs": {"drawn": "params"},
    "train_bwe.extender_views": {"network": "raw_model", "wanted": "needed"},
    "train_bwe.mdctgan_views": {"network": "raw_model", "wanted": "needed"},
    "train_bwe.critic_inputs": {"views": "outputs", "narrow_image": "narrow_mdct"},
    "train_bwe.validate": {"network": "raw_model"},
    "train_enhance.masker_loss": {"network": "raw_model"},
    "train_enhance.dbaiat_loss": {"network": "raw_model"},
    "train_enhance.validate": {"network": "raw_model"},
    "train_separate.penalty": {"network": "raw_model"},
    "train_separate.separated": {"network": "model"},
    "train_separate.validate": {"network": "raw_model"},
    "train_separate.test": {"network": "raw_model"},
    "train_svc.pooling": {"size": "n_fft"},
    "train_svc.band_levels": {"size": "n_fft"},
    "train_svc.source_filter_losses": {"network": "raw_model"},
    "train_svc.sovits_losses": {"network": "raw_model"},
    "train_svc.rebuilt": {"network": "model", "ears": "extractors"},
    "train_svc.validate": {"network": "raw_model", "ears": "extractors"},
    "train_vqvae.fsq_losses": {"network": "raw_model"},
    "train_vqvae.vqvae_losses": {"network": "raw_model"},
    "train_vqvae.validate": {"network": "raw_model", "shown": "sample_item"},
}
PREFIX = __name__.removesuffix("common._compat")  # "fivefold." in the installed package


@functools.cache
def _with_old_parameters(function: Callable[..., Any], old_name: str) -> Callable[..., Any]:
    renamed = RENAMED_PARAMETERS[old_name]

    @functools.wraps(function)
    def adapter(*values: Any, **keywords: Any) -> Any:
        return function(*values, **{renamed.get(key, key): value for key, value in keywords.items()})

    old_names = {new: old for old, new in renamed.items()}
    signature = inspect.signature(function)
    parameters = [item.replace(name=old_names.get(name, name)) for name, item in signature.parameters.items()]
    adapter.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    adapter.__module__, _, adapter.__qualname__ = (PREFIX + old_name).rpartition(".")  # so that it can be pickled
    return adapter


def _forward(module: ModuleType, name: str) -> Any:
    """Finds a name that is no longer in its old module."""
    old = module.__name__.removeprefix(PREFIX)
    moved = MOVED[old]
    default = moved.get("*", old)
    if name == "__all__":  # for `import *`
        names = [*vars(import_module(PREFIX + default)), *moved]
        return [name for name in names if not name.startswith(("_", "*"))]
    if name.startswith("__") or not (name in moved or "*" in moved):
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
    new_module, _, new_name = moved.get(name, "").partition(":")
    found = import_module(PREFIX + (new_module or default))
    return found if new_name == "MODULE" else getattr(found, new_name or name)


class _OldModule(ModuleType):
    """A module that also answers to its old names, and whose functions also take their old parameters."""

    def __getattribute__(self, name: str) -> Any:
        try:
            found = super().__getattribute__(name)
        except AttributeError:
            found = _forward(self, name)
        old_name = super().__getattribute__("__name__").removeprefix(PREFIX) + "." + name
        return _with_old_parameters(found, old_name) if old_name in RENAMED_PARAMETERS else found


class _Finder(MetaPathFinder, Loader):
    """Loads an old module as usual if its file remains, else as an empty one, and adds the forwarding."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith(PREFIX) or name.removeprefix(PREFIX) not in MOVED:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None:
            return ModuleSpec(name, self) if name.startswith(f"{PREFIX}common.") else None
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _ForwardingLoader(name, spec.loader.path)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        module.__class__ = _OldModule


class _ForwardingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        module.__class__ = _OldModule


sys.meta_path.insert(0, _Finder())
# The script that imports `common` first is already being loaded.
for _name in MOVED:
    if PREFIX + _name in sys.modules:
        sys.modules[PREFIX + _name].__class__ = _OldModule
