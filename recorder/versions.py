"""The versions behind a session's or a group's tokens, as numbers on which a lag can be measured."""

from collections.abc import Iterable

from msgspec import Struct

from recorder.turn import VersionSpan, version_number


class VersionRange(Struct, frozen=True):
    """The lowest and the highest version that may have sampled some tokens."""

    oldest: int
    newest: int

    @staticmethod
    def of(spans: Iterable[VersionSpan]) -> "VersionRange | None":
        """The range of some spans. None if there is no span, or if one has a version that isn't an integer."""
        labels: set[str | None] = set()
        for span in spans:
            labels.update((span.oldest, span.newest))
        numbers = [number for number in map(version_number, labels) if number is not None]
        if not labels or len(numbers) < len(labels):
            return None
        return VersionRange(min(numbers), max(numbers))

    @staticmethod
    def spanning(ranges: "Iterable[VersionRange | None]") -> "VersionRange | None":
        """The range that covers several. None if there is none, or if one of them is unknown."""
        known = []
        for each in ranges:
            if each is None:
                return None
            known.append(each)
        if not known:
            return None
        return VersionRange(min(each.oldest for each in known), max(each.newest for each in known))
