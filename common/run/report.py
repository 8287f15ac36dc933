"""report.html: one self-contained page from which to judge a run and choose a checkpoint."""

import re
from html import escape
from pathlib import Path
from typing import Any

from ..audio import Sound, open_sound
from ..checkpoint import read_record
from ..files import write_text
from .figures import curves, player, players
from .logger import is_installed, source_copy
from .samples import list_samples, list_snapshots, sample_name
from .summary import RunSummary, format_score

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


def _table(header: list[str], *rows: list[str]) -> str:
    lines = ["".join(f"<th>{escape(cell)}</th>" for cell in header)]
    lines += ["".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows]
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _grid(kind: str, figures: list[str]) -> str:
    return f'<div class="{kind}">{"".join(figures)}</div>'


def _best_audio(run: Path) -> str:
    """The best model's samples. Each --preview file has a level of its own, and so a grid of its own."""
    groups: dict[str, list[Path]] = {}
    for path in list_samples(run):
        preview = re.match(r"preview \d+", sample_name(path))
        groups.setdefault(preview[0] if preview else "", []).append(path)
    return "".join(_grid("audio", players(paths)) for paths in groups.values())


def _snapshot_table(snapshots: dict[int, Path], about: RunSummary) -> str:
    """A column of validation scores for each snapshot."""
    scores = [read_record(folder).get("scores", {}) for folder in snapshots.values()]
    rows = [[name, about.better(name), *(format_score(own.get(name)) for own in scores)] for name in scores[-1]]
    return _table(["Validation score", "Better", *(f"Step {step}" for step in snapshots)], *rows)


def _snapshot_audio(snapshots: dict[int, Path]) -> str:
    """For each sample that changes with training, a grid of its versions across the run."""
    versions: dict[str, dict[int, Sound]] = {}
    for step, folder in snapshots.items():
        for path in list_samples(folder):
            versions.setdefault(sample_name(path), {})[step] = open_sound(path)
    # Inputs and references never change, and stand beside the best model's audio.
    outputs = [name for name in versions if len({sound.stats.digest for sound in versions[name].values()}) > 1]
    outputs.sort(key=lambda name: not name.startswith("preview"))  # the user's own clips first
    shown = outputs[: max(MAX_SNAPSHOT_PLAYERS // len(snapshots), 1)]

    html = ""
    for name in shown:
        sounds = versions[name]
        peak = max(sound.stats.peak for sound in sounds.values())
        html += _grid("audio", [player(sound, f"{name}, step {step}", peak) for step, sound in sounds.items()])
    if len(shown) < len(outputs):
        html += f"<p>{len(outputs) - len(shown)} more samples are in each snapshot's samples/ folder.</p>"
    return html


def _usage(run: Path, about: RunSummary, snapshots: dict[int, Path]) -> str:
    """The commands that run the snapshots and, last, the best model."""
    program = "fivefold infer" if is_installed() else "python infer.py"

    def command(folder: Path, step: int) -> str:
        own_file = about.config.get("network_file")
        network_file = str(source_copy(run, own_file, step)) if own_file else None
        return escape(f"{program} {about.infer_arguments(str(folder), network_file)}")

    html = f"<p>Voices for --speaker: {escape(', '.join(about.voices()))}.</p>" if about.voices() else ""
    if len(snapshots) > 1:
        commands = "\n".join(command(folder, step) for step, folder in snapshots.items())
        html += f"<p>Each snapshot:</p><pre>{commands}</pre>"
    return html + f"<p>The best model:</p><pre>{command(run / 'best', about.record.get('step', 0))}</pre>"


def write_report(
    run: Path, about: RunSummary, rows: list[dict[str, Any]], snapshots: dict[int, Path] | None = None
) -> None:
    """`about` describes the best model, `rows` are those of metrics.jsonl, and `snapshots` are the ones to compare."""

    def caption(name: str) -> str:
        return f"{name} ({about.better(name)} is better)" if about.better(name) in ("higher", "lower") else name

    title = escape(f"{about.task[0]}: {run.resolve().name}")
    snapshots = list_snapshots(run) if snapshots is None else snapshots
    stride = len(snapshots) // (MAX_SNAPSHOT_PLAYERS + 1) + 1
    snapshots = dict(sorted(list(snapshots.items())[::-stride]))  # from the latest, so that it is always shown
    sections = [
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>{title}</title><style>{STYLE}</style>",
        f"<h1>{title}</h1><p>{escape(about.origin())}</p><p>Data: {escape(about.data)}</p>",
        "<h2>Scores</h2>" + _table(*about.table()),
        "<h2>Listen to the best model</h2><p>The players hold MP3. The exact audio is in samples/.</p>",
        _best_audio(run),
    ]
    if len(snapshots) > 1:
        sections += ["<h2>Across the run</h2>", _snapshot_table(snapshots, about), _snapshot_audio(snapshots)]
    sections += [
        "<h2>Curves</h2>" + _grid("curves", curves(rows, about.baseline, caption)),
        f"<h2>Training command</h2><pre>{escape(about.command)}</pre>",
        "<h2>Use this model</h2>" + _usage(run, about, snapshots),
    ]
    write_text(run / "report.html", "\n".join(sections) + "</html>\n")
