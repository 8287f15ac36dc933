"""--then and --loudness: jobs that are built from other jobs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from common.audio import Sound
from common.errors import require
from common.metrics.streams import spooled
from tasks.job import Job
from tasks.loudness import with_loudness


def _followed_by(job: Job, process: Callable[[Sound], Sound]) -> Job:
    """The job, with `process` applied to its result, whether that comes from audio or from a file of units."""
    from_units = job.from_units
    return replace(
        job,
        process=lambda sound: process(job.process(sound)),
        from_units=(lambda file: process(from_units(file))) if from_units else None,
    )


def chain(first: Job, second: Job) -> Job:
    """A job that gives the result of `first` to `second`.

    Results wait in temporary files, since a model may read its input twice and a writer its output.
    """
    require(not first.stems and not first.to_units, "--then cannot follow stems or --units: put that model last")
    stored = _followed_by(first, spooled)
    if to_units := second.to_units:
        return Job(stored.process, to_units=lambda sound: to_units(stored.process(sound)))
    both = _followed_by(stored, lambda sound: spooled(second.process(sound)))
    return replace(both, stems=second.stems)


def at_loudness(job: Job, lufs: float) -> Job:
    """The job, with each result brought to this loudness."""
    require(-60 <= lufs <= 0, f"--loudness is in LUFS, from -60 to 0 (-16 is usual for podcasts), not {lufs:g}")
    require(not job.stems and not job.to_units, "--loudness does not apply to stems or to --units")
    return _followed_by(job, partial(with_loudness, lufs=lufs))
