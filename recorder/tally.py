"""A few figures that sum up a session's turns. They are stored at its finish, so that an overview reads no tokens."""

from msgspec import Struct

from recorder.forks import ForkTally
from recorder.versions import VersionRange


class Tally(Struct, frozen=True):
    """The totals of a session. `turns` counts all that are in a stream, and the other figures only the policy's."""

    turns: int = 0
    streams: int = 0
    trained_tokens: int = 0
    longest_stream: int = 0
    finish_reasons: dict[str, int] = {}
    versions: tuple[str | None, ...] = ()
    """Each version once, in order of appearance. A token that lies between two versions counts as the older one."""
    version_range: VersionRange | None = None
    forks: ForkTally = ForkTally()
    cached_tokens: int = 0
    uncached_tokens: int = 0
    """With `cached_tokens`, these are the prompts of the turns whose engine said what it had in its prefix cache."""
