"""--then and --loudness: jobs that are built from other jobs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from common.audio import Sound
from common.errors import require
from tasks.job import Job, with_progress_bar
from tasks.loudness import with_loudness
from tasks.scoring.streams import spooled


def _followed_by(job: Job, process: Callable[[Sound], Sound]) -> Job:
    """The job, with `process` applied to its result, whether that comes from audio or from a file of units."""
    from_units = job.from_units
    return replace(
        job,
        process=lambda sound: process(job.process(sound)),
        from_units=(lambda file: process(from_units(file))) if from_units else None,
    )


def _run_once(job: Job) -> Job:
    """The job, with its result kept in a temporary file, so that reading it twice does not run the model twice."""

    def process(sound: Sound) -> Sound:
        seconds = sound.stats.samples / sound.rate
        return spooled(with_progress_bar(job.process(sound), seconds, "Running the model"))

    return replace(_followed_by(job, spooled), process=process)


def one_after_another(jobs: Sequence[Job]) -> Job:
    """A job that gives the result of each of `jobs` to the next."""
    if len(jobs) == 1:
        return jobs[0]
    joined = _run_once(jobs[0])
    for job in jobs[1:]:
        require(not joined.stems and not joined.to_units, "--then cannot follow stems or --units: put that model last")
        joined = _join(joined, _run_once(job))
    return joined


def _join(first: Job, second: Job) -> Job:
    if to_units := second.to_units:
        return Job(first.process, to_units=lambda sound: to_units(first.process(sound)), survey=first.survey)
    joined = replace(_followed_by(first, second.process), stems=second.stems)
    if survey := second.survey:
        require(not first.survey, "--transpose auto_all decides for one singing model: run the next by itself")
        return replace(joined, survey=lambda sound: survey(first.process(sound)))
    return joined


def at_loudness(job: Job, lufs: float) -> Job:
    """The job, with each result brought to this loudness."""
    require(-60 <= lufs <= 0, f"--loudness is in LUFS, from -60 to 0 (-16 is usual for podcasts), not {lufs:g}")
    require(not job.stems and not job.to_units, "--loudness does not apply to stems or to --units")
    return _followed_by(_run_once(job), partial(with_loudness, lufs=lufs))
