"""What people read about a run: each model folder's card, and report.html, one page with no outside links."""

import base64
import io
import json
import math
import re
import shlex
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import scipy
import soundfile
from huggingface_hub import EvalResult, ModelCardData

from .. import checkpoint
from ..args import TrainArgs, as_flags
from ..audio import Sound, open_sound, pad_or_trim
from ..checkpoint import LICENCE, read_record
from ..data import is_hub_id, split_source
from ..files import write_text
from ..hub import RUN_KEY
from ..metrics import Scores, higher_is_better, variant
from .logs import IS_INSTALLED, History, same_validation, source_copy
from .outputs import Record, list_samples, list_snapshots, sample_name

TASKS = {  # for each task: its title, the extra flags that infer.py needs, and what its baseline is
    "enhance": ("Speech enhancement", "", "noisy input"),
    "separate": ("Music source separation", "", "equal shares of the mixture"),
    "bwe": ("Bandwidth extension", "", "plain resampling"),
    "vqvae": ("Speech units and voice conversion", " --speaker NAME", "a bigram model of samples"),
    "svc": ("Singing voice conversion", " --speaker NAME --transpose auto", "the unconverted source"),
}
_SINGING_NOTICE = (
    "Besides the singers' names, timbre and pitch, the weights hold {} frames of each singer's training audio, as "
    "features of the content encoder. The frames are stored in no order of time, but each tells which sound was sung. "
    "Chaining similar frames may bring back syllables or words, and whole phrases if the run began with release 0.2 "
    "or earlier on under three minutes of a singer."
)
MAX_SNAPSHOT_PLAYERS = 32  # bounds the page's size, and the time to draw it
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1500px; margin: 2em auto; padding: 0 1em; color: #222 }
table { border-collapse: collapse } th, td { padding: .3em 1em; border-bottom: 1px solid #ddd; text-align: left }
pre { background: #f4f4f4; padding: 1em; white-space: pre-wrap; overflow-wrap: anywhere }
.audio, .curves { display: grid; gap: 1em; margin: 1em 0 2em }
.audio { grid-template-columns: repeat(auto-fill, minmax(min(560px, 100%), 1fr)) }
.curves { grid-template-columns: repeat(auto-fill, minmax(320px, 1fr)) }
figure { margin: 0 } figcaption { font-weight: 600; overflow-wrap: anywhere } img, audio { width: 100% }
figure:has(img[alt$=mixture]) { grid-column: 1 / -1; max-width: 680px }  /* so that each stem's pair shares a row */
"""


def _task(config: dict[str, Any]) -> tuple[str, str, str]:
    return TASKS.get(config["task"], (config["task"], "", "unprocessed input"))


def _voices(config: dict[str, Any]) -> list[str]:
    return config["settings"].get("speakers") or config["settings"].get("singers") or []


def _infer_arguments(config: dict[str, Any], model: str, network_file: str | None) -> str:
    """The words after `infer.py` that run this model. Its first voice stands for any."""
    flags = _task(config)[1].replace("NAME", shlex.quote(next(iter(_voices(config)), "NAME")))
    if network_file:
        flags += f" --network_file {shlex.quote(network_file)}"
    return f"{shlex.quote(model)} input.wav --output_dir out{flags}"


def _better(name: str, record: Record) -> str:
    """Which way a score is better: higher, lower or neither. A user's own score is not known, and gets ""."""
    higher = not record["lowest"] if name == record.get("by") and "lowest" in record else higher_is_better(name)
    if higher is None:
        return "neither" if variant(name) else ""
    return "higher" if higher else "lower"


def _format_score(value: float | None) -> str:
    return f"{value:.4g}" if value is not None and math.isfinite(value) else "-"


def _hub_ids(sources: Any) -> list[str]:
    """Those of a flag's sources that are on the Hub. A copied script's flag may take only one source, or none."""
    sources = sources if isinstance(sources, list) else [sources]
    return [split_source(source)[0] for source in sources if isinstance(source, str) and is_hub_id(source)]


@dataclass
class Summary:
    """What the cards and the report say about a run. A record picks the model that is meant."""

    args: TrainArgs
    config: dict[str, Any]
    places: dict[str, Any]  # the settings that say where something is
    history: History
    rows: list[dict[str, Any]]  # the lines of metrics.jsonl
    audio: str  # a sentence or two on the amount of training and validation audio
    hub_id: str | None

    def hub_datasets(self) -> dict[str, list[str]]:
        return {name: _hub_ids(value) for name, value in as_flags(self.args).items() if name.endswith("dataset")}

    def public_history(self) -> History:
        """The history without local paths. Hub ids, starter models and the demo audio keep their names."""
        public = {"demo", self.hub_id, self.history.base_model}.union(*self.hub_datasets().values())
        public |= {f"pretrained/{path.name}" for path in checkpoint.ROOT.glob("pretrained/*")}
        public.update(_hub_ids(list(self.places.values())))
        return self.history.without_paths(lambda value: bool({split_source(value)[0], value.split("@")[0]} & public))

    def origin(self, record: Record) -> str:
        text = f"{self.config['model']} at step {record['step']}"
        if "by" in record:
            text += f" ({record.get('weights')} weights), the best on validation by {record['by']}"
        return text + "."

    def data(self, record: Record) -> str:
        datasets = self.public_history().at(record["step"])["flags"].get("dataset", [])
        names = dict.fromkeys("Local audio" if name == "DATASET" else name for name in datasets)  # each only once
        text = f"{', '.join(names)}. {self.audio}"
        if corrected_at := self.history.at(record["step"]).get("validation", {}).get("corrected_at"):
            text += f" Up to step {corrected_at}, an earlier release read or split the audio differently."
        return text

    def starting_scores(self, record: Record) -> Scores:
        """The scores of the --init_from model at step 0, if they can be compared with this record's."""
        is_comparable = same_validation(record.get("validation"), self.history.at(1).get("validation"))
        if not (is_comparable and self.rows and self.rows[0]["step"] == 0):
            return {}
        return {name.removeprefix("valid/"): value for name, value in self.rows[0].items() if isinstance(value, float)}

    def table(self, record: Record) -> list[list[str]]:
        """The validation scores, under a header row."""
        columns = {"Model": record.get("scores", {})}
        if starting_scores := self.starting_scores(record):
            columns["Before fine-tuning"] = starting_scores
        if baseline := (record.get("validation") or {}).get("baseline"):
            columns[f"Baseline: {_task(self.config)[2]}"] = baseline
        rows = [["Validation score", "Better", *columns, "Definition"]]
        for name in columns["Model"]:
            values = [_format_score(scores.get(name)) for scores in columns.values()]
            rows.append([name, _better(name, record), *values, variant(name)])
        return rows

    def metadata(self, record: Record) -> dict[str, Any]:
        """What the Hub indexes: the data sets, the base model and the validation scores."""
        scores = {name: value for name, value in record.get("scores", {}).items() if math.isfinite(value)}
        valid_sources = self.args.valid_dataset or self.args.dataset
        valid_ids = _hub_ids(valid_sources) if len(valid_sources) == 1 else []
        results = [
            EvalResult(
                task_type="audio-to-audio",
                task_name=_task(self.config)[0],
                dataset_type=valid_ids[0] if valid_ids else "custom",
                dataset_name="The run's own validation audio",
                metric_type=name,
                metric_name=f"{name} ({variant(name)})" if variant(name) else name,
                metric_value=float(f"{value:.4g}"),
            )
            for name, value in scores.items()
        ]
        training = [ids for name, ids in self.hub_datasets().items() if not name.startswith(("valid", "test"))]
        return {
            "datasets": sorted(set().union(*training)) or None,
            "base_model": self.history.base_model if self.history.base_model != self.hub_id else None,
            "metrics": list(scores) or None,
            "model_name": (self.hub_id or self.config["model"]) if results else None,
            "eval_results": results or None,
            RUN_KEY: self.history.id,
        }

    def card(self, record: Record) -> str:
        sections = []
        if LICENCE in self.config:
            terms = "This model was fine-tuned from released weights, whose terms apply to it too."
            sections += ["## Licence", escape_markdown(f"{terms} {self.config[LICENCE]}")]
        header, *rows = self.table(record)
        if rows:
            lines = [" | ".join(map(escape_markdown, row)) for row in (header, ["---"] * len(header), *rows)]
            sections += ["## Scores", "\n".join(f"| {line} |" for line in lines)]
        sections += ["## Data", escape_markdown(self.data(record))]
        if frames := self.config["settings"].get("kept_frames"):
            sections += ["## What the weights hold", _SINGING_NOTICE.format(frames)]
        sections += ["## Training", _indented(self.public_history().commands(record["step"]))]
        origin = f"{self.origin(record)} Trained with fivefold."
        return render_card(self.config, origin, sections, self.hub_id or "THIS_FOLDER", self.metadata(record))


def escape_markdown(text: str) -> str:
    """Names come from users' files, so neither Markdown nor HTML may act on them."""
    return "".join(f"&#{ord(letter)};" if letter in "<>&[]|`*\\\n" else letter for letter in text)


def _indented(text: str) -> str:
    """A Markdown code block, which unlike a fenced one cannot be ended from inside."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def render_card(config: dict[str, Any], origin: str, body: list[str], model: str, metadata: dict[str, Any]) -> str:
    """A whole card: what the model is and how to run it, then the `body`, then its settings."""
    header = ModelCardData(library_name="fivefold", pipeline_tag="audio-to-audio", tags=[config["task"]], **metadata)
    network_file = config.get("network_file")
    score_flags = f" --network_file {shlex.quote(network_file)}" if network_file else ""
    sections = [
        f"---\n{header.to_yaml()}\n---",
        f"# {_task(config)[0]}",
        escape_markdown(origin),
        "## Use",
        "In a checkout of fivefold:",
        _indented(f"python infer.py {_infer_arguments(config, model, network_file)}"),
        _indented(f"python score.py {model} --dataset TEST_SET{score_flags}"),
        "With the package installed, `fivefold infer` and `fivefold score` take the same words.",
    ]
    if network_file:
        sections.append(
            "This network is not one of fivefold's, and a model holds no code: ask its author for the file."
        )
    settings = checkpoint.hide_paths(config["settings"])
    sections += [*body, "## Settings", _indented(json.dumps(settings, ensure_ascii=False))]
    for name, value in settings.items():
        if str(value).startswith(checkpoint.PATH_ALIAS):
            sections.append(f"This model needs a folder that is not published: ask its author, and give --{name}.")
    return checkpoint.seal("\n\n".join(sections) + "\n\n")


def _data_url(kind: str, content: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def new_axes(inches: tuple[float, float] = (4.4, 2.6)) -> Any:
    """Matplotlib axes in a figure of their own, with just enough room for their labels."""
    from matplotlib.figure import Figure  # slow to import

    width, height = inches
    figure = Figure(inches)
    figure.subplots_adjust(left=0.7 / width, right=1 - 0.13 / width, bottom=0.47 / height, top=1 - 0.13 / height)
    return figure.subplots()


def _figure(axes: Any, caption: str, extra: str = "", kind: str = "png") -> str:
    """A <figure> with the axes as an image of this `kind`, and the `extra` HTML under it."""
    image = io.BytesIO()
    axes.figure.savefig(image, format=kind, dpi=110)
    tag = f'<img alt="{escape(caption)}" src="{_data_url(f"image/{kind}", image)}">'
    return f"<figure><figcaption>{escape(caption)}</figcaption>{tag}{extra}</figure>"


def _curves(rows: list[dict[str, Any]], best: Record, baseline: Scores) -> str:
    """A chart for each name in metrics.jsonl, with a line each for training, validation, each EMA and the test set."""
    charts: dict[str, dict[str, dict[int, float]]] = {}
    for row in rows:
        for key, value in row.items():
            if isinstance(value, float) and key != "seconds":
                line, _, name = key.rpartition("/")  # such as "valid/ema_0.999" and "nsdr"
                charts.setdefault(name, {}).setdefault(line or "train", {})[row["step"]] = value
    html = ""
    for name, lines in charts.items():
        axes = new_axes()
        for line, points in lines.items():
            axes.plot(list(points), list(points.values()), marker="." if len(points) < 30 else "", label=line)
        if name in baseline:
            axes.axhline(baseline[name], color="grey", linestyle="--", label="baseline")
        axes.set_xlabel("step")
        axes.legend(fontsize=7)
        better = _better(name, best)
        html += _figure(axes, f"{name} ({better} is better)" if better in ("higher", "lower") else name)
    return f'<div class="curves">{html}</div>'


def _spectrogram(audio: np.ndarray, rate: int) -> Any:
    """Axes with the spectrogram of one channel. A square-root frequency axis gives the harmonics room."""
    window = round(0.048 * rate)
    n_fft = 2 ** math.ceil(math.log2(2 * window))
    audio = pad_or_trim(audio, max(len(audio), window))
    hop = max(len(audio) // 800, window // 16)
    hertz, _, power = scipy.signal.spectrogram(
        audio, rate, "hann", window, max(window - hop, 0), n_fft, detrend=False, scaling="spectrum"
    )
    # Each of the 480 rows of the image shows the strongest of its bins.
    first_bins = (np.linspace(0, 1, 480, endpoint=False) ** 2 * len(hertz)).astype(int)
    decibels = 10 * np.log10(np.maximum.reduceat(power, first_bins) + 1e-18)

    axes = new_axes((7.0, 4.6))
    extent = (0, len(audio) / rate, 0, math.sqrt(rate / 2000))
    axes.imshow(decibels, origin="lower", aspect="auto", extent=extent, cmap="magma", vmin=-105, vmax=-15)
    ticks = [khz for khz in (0, 0.1, 0.25, 0.5, 1, 2, 4, 8, 12, 16, 22, 32, 48) if khz <= rate / 2000]
    axes.set_yticks(np.sqrt(ticks), [f"{tick:g}" for tick in ticks])
    axes.set(xlabel="seconds", ylabel="kHz")
    return axes


def players(sounds: dict[str, Sound]) -> str:
    """A grid of spectrograms over audio players, by caption. All have one gain, so that they can be compared."""
    sounds = {caption: sound.to(sound.rate, min(sound.channels, 2)) for caption, sound in sounds.items()}
    peak = max(1e-9, *(sound.stats.peak for sound in sounds.values()))
    html = ""
    for caption, sound in sounds.items():
        audio = sound.read() * np.float32(0.9 / peak)
        playable = Sound.of(audio, sound.rate).to(48000, sound.channels).read()
        mp3 = io.BytesIO()
        soundfile.write(mp3, playable.T, 48000, format="MP3", compression_level=0.1, bitrate_mode="VARIABLE")
        tag = f'<audio controls src="{_data_url("audio/mpeg", mp3)}"></audio>'
        html += _figure(_spectrogram(audio.mean(0), sound.rate), caption, tag, kind="jpeg")
    return f'<div class="audio">{html}</div>'


def _table(header: list[str], *rows: list[str]) -> str:
    lines = ["".join(f"<th>{escape(cell)}</th>" for cell in header)]
    lines += ["".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows]
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _best_audio(run: Path) -> str:
    """The best model's samples. Each --preview file has a level of its own, and so a grid of its own."""
    groups: dict[str, dict[str, Sound]] = {}
    for path in list_samples(run):
        preview = re.match(r"preview \d+", sample_name(path))
        groups.setdefault(preview[0] if preview else "", {})[sample_name(path)] = open_sound(path)
    return "".join(map(players, groups.values()))


def _across_the_run(snapshots: dict[int, Path], best: Record) -> str:
    """The snapshots' scores side by side, and the versions of each sample that changes with training."""
    scores = [read_record(folder)["scores"] for folder in snapshots.values()]
    rows = [[name, _better(name, best), *(_format_score(own.get(name)) for own in scores)] for name in scores[-1]]
    html = _table(["Validation score", "Better", *(f"Step {step}" for step in snapshots)], *rows)

    versions: dict[str, dict[str, Sound]] = {}
    for step, folder in snapshots.items():
        for path in list_samples(folder):
            versions.setdefault(sample_name(path), {})[f"{sample_name(path)}, step {step}"] = open_sound(path)
    # Inputs and references never change, and stand beside the best model's audio.
    outputs = [name for name in versions if len({sound.stats.digest for sound in versions[name].values()}) > 1]
    outputs.sort(key=lambda name: not name.startswith("preview"))  # the user's own clips first
    shown = outputs[: max(MAX_SNAPSHOT_PLAYERS // len(snapshots), 1)]
    html += "".join(players(versions[name]) for name in shown)
    if len(shown) < len(outputs):
        html += f"<p>{len(outputs) - len(shown)} more samples are in each snapshot's samples/ folder.</p>"
    return html


def write_report(summary: Summary, best: Record, step: int, base_is_unbeaten: bool = False) -> None:
    """Writes report.html at `step`, with only those validation scores that can be compared with the best model's."""
    run = summary.args.output_dir
    config = summary.config

    def validation_at(step: int) -> dict[str, Any]:
        return summary.history.at(step).get("validation", {})

    def is_comparable(step: int) -> bool:
        return same_validation(validation_at(step), best.get("validation") or {})

    def command(folder: Path, step: int) -> str:
        network_file = str(source_copy(run, config["network_file"], step)) if "network_file" in config else None
        program = "fivefold infer" if IS_INSTALLED else "python infer.py"
        return escape(f"{program} {_infer_arguments(config, str(folder), network_file)}")

    rows = [row for row in summary.rows if not any("valid/" in name for name in row) or is_comparable(row["step"])]
    note = " Scores from steps with other validation settings are left out." if len(rows) < len(summary.rows) else ""
    scored = [(at, folder) for at, folder in list_snapshots(run).items() if "scores" in read_record(folder)]
    scored = [(at, folder) for at, folder in scored if is_comparable(at)]
    stride = len(scored) // (MAX_SNAPSHOT_PLAYERS + 1) + 1  # so that one sample's versions fit the page
    snapshots = dict(sorted(scored[::-stride]))  # from the latest, so that it is always shown
    title = escape(f"{_task(config)[0]}: {run.resolve().name}")
    sections = [
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>{title}</title><style>{STYLE}</style>",
        f"<h1>{title}</h1><p>{escape(summary.origin(best))}</p><p>Data: {escape(summary.data(best) + note)}</p>",
        "<h2>Scores</h2>" + _table(*summary.table(best)),
        "<h2>Listen to the best model</h2><p>The players hold MP3. The exact audio is in samples/.</p>",
        _best_audio(run),
    ]
    if len(snapshots) > 1:
        sections += ["<h2>Across the run</h2>", _across_the_run(snapshots, best)]
    sections += [
        "<h2>Curves</h2>" + _curves(rows, best, validation_at(best["step"]).get("baseline", {})),
        f"<h2>Training command</h2><pre>{escape(summary.history.commands(step))}</pre>",
        "<h2>Use this model</h2>",
    ]
    if "by" in best:
        score = f"{best['by']} ({variant(best['by'])})" if variant(best["by"]) else best["by"]
        advice = f"Use best/, from step {best['step']} of {step}. Of this run's models, it has the best {score}."
        if base_is_unbeaten:
            advice += " But it is no better than the model that the run began with, so prefer that one."
        sections.append(f"<p>{escape(advice)}</p>")
    if _voices(config):
        sections.append(f"<p>Voices for --speaker: {escape(', '.join(_voices(config)))}.</p>")
    if len(snapshots) > 1:
        commands = "\n".join(command(folder, at) for at, folder in snapshots.items())
        sections.append(f"<p>Each snapshot:</p><pre>{commands}</pre>")
    sections.append(f"<p>The best model:</p><pre>{command(run / 'best', best['step'])}</pre>")
    write_text(run / "report.html", "\n".join(sections) + "</html>\n")
