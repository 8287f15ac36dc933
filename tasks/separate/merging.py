"""Sources that are sums of stems. The name says which, so a checkpoint needs to store nothing else.

drums+bass is the sum of those two, and no_vocals or no_drums+bass is the sum of all the others.
A stem that really has such a name is taken as it is.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from common import checkpoint
from common.audio import Blocks, Sound
from common.data import Item, Recording
from common.errors import listing, require
from tasks.scoring.streams import stacked
from tasks.separate.data import set_aside_sums

_ALL_BUT = "no_"


def with_complement(sources: Sequence[str]) -> list[str]:
    """The names in lower case, without repeats. A single one gains its complement: vocals gains no_vocals."""
    names = list(dict.fromkeys(name.lower() for name in sources))
    if len(names) != 1:
        return names
    chosen = names[0].removeprefix(_ALL_BUT)
    return [chosen, _ALL_BUT + chosen]


def stems_in(source: str, stems: Collection[str]) -> list[str]:
    """The stems that `source` is the sum of, given all that there are. It may name some that are not among them."""
    if source in stems:
        return [source]
    named = source.removeprefix(_ALL_BUT).split("+")
    if source.startswith(_ALL_BUT):
        return sorted(set(stems) - set(named))
    return named


@dataclass(eq=False)
class _Sum(Recording):
    """Several stems as one recording, so that they are cached, cropped and scored like any other."""

    stems: dict[str, Recording]

    def open(self, on_warning: Callable[[str], None] | None = None) -> Sound:
        sounds = {name: stem.open(on_warning) for name, stem in self.stems.items()}
        seconds = max(sound.stats.samples / sound.rate for sound in sounds.values())  # stems that end early are padded
        rate = max(sound.rate for sound in sounds.values())
        channels = max(sound.channels for sound in sounds.values())
        samples = round(seconds * rate)
        side_by_side = stacked([sound.to(rate, channels) for sound in sounds.values()], samples)

        def blocks() -> Blocks:
            for block in side_by_side.blocks():
                yield block.reshape(len(sounds), channels, -1).sum(0)

        return Sound(rate, channels, blocks)


def _summed(stems: dict[str, Recording]) -> Recording:
    """The sum of the stems. Its version joins theirs, so that the cache notices a change in any of them."""
    first, *others = stems.values()
    if not others:
        return first
    label = " + ".join(stem.label for stem in stems.values())
    version = " + ".join(stem.version for stem in stems.values())
    return _Sum(label, version, first.file, stems)


def merge_stems(items: list[Item[Recording]], sources: Sequence[str]) -> None:
    """In each song, replaces the stems that make up one of `sources` by their sum, in place."""
    for item in items:
        set_aside_sums(item, sources)
        stems = set(item.parts) - {"mixture"}
        stems_by_source = {source: stems_in(source, stems) for source in sources}
        uses = Counter(name for names in stems_by_source.values() for name in names)
        repeated = [name for name, count in uses.items() if count > 1]
        require(not repeated, f"the sources {', '.join(sources)} would count {listing(repeated)} twice in {item.name}")

        for source, names in stems_by_source.items():
            if names == [source]:
                continue
            missing = [name for name in names if name not in stems]
            require(not missing, f"no {listing(missing)} for {item.name}, which {source} needs: silent stems will do")
            require(names, f"{item.name} has no stem left for {source}: add one, or remove that song")
            item.parts[source] = _summed({name: item.parts.pop(name) for name in names})


def transfer_sources(model: Any, init_from: str) -> str:
    """Loads a separator's weights by source name, and returns a line that says what became of each source.

    Where the network allows it, a merged source starts as the sum of the checkpoint's sources that it holds.
    """
    known = checkpoint.read_config(init_from)["settings"]["sources"]
    sums = {}
    if getattr(model, "linear_outputs", False):
        for source in model.config.sources:
            parts = [name for name in stems_in(source, known) if name in known]
            if parts and source not in known:
                sums[source] = parts
    return checkpoint.transfer(model, init_from, "sources", model.source_axes(), sums)
