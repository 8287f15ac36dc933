"""The two pages that describe a run: report.html and the model card."""

import base64
import io
import json
import math
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from ..audio import open_sound
from ..files import write_text
from ..metrics import Scores, variant

TASKS = {  # title, extra flags for infer.py, what the baseline is
    "enhance": ("Speech enhancement", "", "noisy input"),
    "separate": ("Music source separation", "", "equal shares of the mixture"),
    "bwe": ("Bandwidth extension", "", "plain resampling"),
    "vqvae": ("Speech units and voice conversion", " --speaker NAME", "doing nothing"),
    "svc": ("Singing voice conversion", " --speaker NAME --transpose auto", "the source as it is"),
}
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em; color: #222 }
table { border-collapse: collapse } th, td { padding: .3em 1em; border-bottom: 1px solid #ddd; text-align: left }
pre { background: #f4f4f4; padding: 1em; white-space: pre-wrap; overflow-wrap: anywhere }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(320px, 1fr)); gap: 1em }
figure { margin: 0 } figcaption { font-weight: 600 } img, audio { width: 100% }
"""


@dataclass
class RunSummary:
    config: dict[str, Any]
    record: dict[str, Any]  # the step, and for a validated model its scores
    baseline: Scores
    data: str
    command: str
    hub_id: str | None

    @property
    def task(self) -> tuple[str, str, str]:
        return TASKS.get(self.config["task"], (self.config["task"], "", "doing nothing"))

    def origin(self) -> str:
        text = f"{self.config['model']} at step {self.record.get('step')}"
        chosen = f" ({self.record.get('weights')} weights), the best on validation by {self.record.get('by')}"
        return text + (chosen if "scores" in self.record else "") + "."

    def table(self) -> list[list[str]]:
        rows = [["Validation score", "Model", f"Baseline: {self.task[2]}", "Variant"]]
        for name, value in self.record.get("scores", {}).items():
            figures = [f"{x:.3f}" if math.isfinite(x) else "-" for x in (value, self.baseline.get(name, math.nan))]
            rows.append([name, *figures, variant(name)])
        return rows


def escape_markdown(text: str) -> str:
    """Names come from users' files: neither Markdown nor HTML may act on them."""
    return "".join(f"&#{ord(letter)};" if letter in "<>&[]|`*\\\n" else letter for letter in text)


def indented(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.splitlines())


def model_card(about: RunSummary) -> str:
    title, flags, _ = about.task
    header, *rows = (f"| {' | '.join(map(escape_markdown, row))} |" for row in about.table())
    checkpoint = about.hub_id or "THIS_FOLDER"
    sections = [
        f"---\nlibrary_name: fivefold\npipeline_tag: audio-to-audio\ntags:\n- {about.config['task']}\n---",
        f"# {title}\n\n{escape_markdown(about.origin())} Trained with fivefold.",
        "## Use\n\nIn a checkout of fivefold:",
        indented(f"python infer.py {checkpoint} input.wav --output_dir out{flags}"),
        indented(f"python score.py {checkpoint} --dataset TEST_SET"),
        "With the package installed, `fivefold infer` and `fivefold score` take the same words.",
        *(["## Scores", "\n".join([header, "|---|---|---|---|", *rows])] if rows else []),
        f"## Data\n\n{escape_markdown(about.data)}",
        f"## Training\n\n{indented(about.command)}",
        f"## Settings\n\n{indented(json.dumps(about.config['settings'], ensure_ascii=False))}",
    ]
    return "\n\n".join(sections) + "\n"


def data_url(kind: str, content: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def new_axes() -> Any:
    from matplotlib.figure import Figure  # slow to import, and needed only here

    figure = Figure((4.4, 2.6))
    figure.subplots_adjust(left=0.16, right=0.97, bottom=0.18, top=0.95)
    return figure.subplots()


def figure_html(axes: Any, caption: str, extra: str = "") -> str:
    image = io.BytesIO()
    axes.figure.savefig(image, format="png", dpi=110)
    tag = f'<img alt="{escape(caption)}" src="{data_url("image/png", image)}">'
    return f"<figure><figcaption>{escape(caption)}</figcaption>{tag}{extra}</figure>"


def curves(rows: list[dict[str, Any]], baseline: Scores) -> list[str]:
    """A chart for each logged value. Scores of one name (raw, averaged and test) share a chart."""
    charts: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for row in rows:
        for key, value in row.items():
            if isinstance(value, float) and key != "seconds":
                line, _, name = key.rpartition("/")
                charts.setdefault(name, {}).setdefault(line or "train", []).append((row["step"], value))
    figures = []
    for name, lines in charts.items():
        axes = new_axes()
        for line, points in lines.items():
            axes.plot(*zip(*points, strict=True), marker="." if len(points) < 30 else "", label=line)
        if name in baseline:
            axes.axhline(baseline[name], color="grey", linestyle="--", label="baseline")
        axes.set_xlabel("step")
        axes.legend(fontsize=7)
        figures.append(figure_html(axes, name))
    return figures


def players(paths: list[Path]) -> list[str]:
    """Spectrograms and audio, all at one gain and on one colour scale so that they can be compared."""
    sounds = [open_sound(path) for path in paths]
    peak = max([1e-9, *(float(np.abs(sound.read()).max()) for sound in sounds)])
    figures = []
    for path, sound in zip(paths, sounds, strict=True):
        audio, axes, wav = sound.read() * (0.95 / peak), new_axes(), io.BytesIO()
        size = 2 ** round(math.log2(sound.rate / 32))
        frames = np.lib.stride_tricks.sliding_window_view(np.pad(audio.mean(0), size // 2), size)[:: size // 4]
        level = 20 * np.log10(np.abs(np.fft.rfft(frames * np.hanning(size))) * 4 / size + 1e-9)
        extent = (0, audio.shape[1] / sound.rate, 0, sound.rate / 2000)
        axes.imshow(level.T, origin="lower", aspect="auto", extent=extent, cmap="magma", vmin=-105, vmax=-15)
        axes.set(xlabel="seconds", ylabel="kHz")
        soundfile.write(wav, audio.T, sound.rate, format="WAV")
        player = f'<audio controls src="{data_url("audio/wav", wav)}"></audio>'
        figures.append(figure_html(axes, path.stem.partition(" ")[2], player))
    return figures


def write_report(run: Path, about: RunSummary, rows: list[dict[str, Any]]) -> None:
    title = escape(f"{about.task[0]}: {run.resolve().name}")
    table = "".join(
        "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for index, row in enumerate(about.table())
        for tag in ["td" if index else "th"]
    )
    page = f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{title}</title><style>{STYLE}</style>
<h1>{title}</h1><p>{escape(about.origin())}</p><p>Data: {escape(about.data)}</p>
<h2>Scores</h2><table>{table}</table>
<h2>Listen</h2><div class="grid">{"".join(players(sorted(run.glob("samples/[0-9]*.wav"))))}</div>
<h2>Curves</h2><div class="grid">{"".join(curves(rows, about.baseline))}</div>
<h2>Command</h2><pre>{escape(about.command)}</pre></html>
"""
    write_text(run / "report.html", page)
