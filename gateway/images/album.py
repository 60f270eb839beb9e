"""The images of one open session.

A file is in memory only from its decoding until its turn is committed, and only while its request holds it. From then
on the session keeps its digest and size, under the fingerprint of the JSON that it came in. So a replayed image costs
one hash, and its bytes are read from the store when an engine needs them.
"""

from collections.abc import Collection, Iterable
from weakref import WeakValueDictionary

from gateway import limits
from gateway.images.sent import Note
from recorder.images import Image, ImageBytes, ImageFile
from recorder.store.writer import ShardWriter
from recorder.turn import Turn

_MOST_FINGERPRINTS = 10 * limits.IMAGES


class Album:
    """Knows which images a session has stored, and where the bytes of the others are.

    Args:
        store: The shard that the session is recorded in.
        stored: The digests of the images that it has there already.
    """

    def __init__(self, store: ShardWriter, stored: set[str]) -> None:
        self._store = store
        self._stored = stored
        self._known: dict[bytes, Image | Note] = {}
        self._unsaved: WeakValueDictionary[bytes, ImageFile] = WeakValueDictionary()
        self.most_shown = limits.IMAGES
        """How many images a prompt may have, which an engine's refusal may show to be fewer."""
        self.suspected: set[str] = set()
        """The digests of the images with which an engine has refused a prompt once, perhaps for another cause."""
        self.refused: set[str] = set()
        """Those with which it has done so again."""

    @property
    def has_stored_any(self) -> bool:
        """Whether one of the session's committed turns has an image."""
        return bool(self._stored)

    def find(self, fingerprint: bytes) -> Image | ImageFile | Note | None:
        """What came with this fingerprint before: its file if that is still unsaved, or else its name or its note."""
        return self._known.get(fingerprint) or self._unsaved.get(fingerprint)

    def add(self, fingerprint: bytes, file: ImageFile) -> Image | ImageFile:
        """Take in a decoded image, and give what `find` now would. A file lasts as long as the caller keeps it."""
        if file.digest in self._stored:
            return self._remember_name(fingerprint, file)
        return self._unsaved.setdefault(fingerprint, file)

    def remember(self, fingerprint: bytes, reading: Image | Note) -> None:
        """Have `find` give this, so that a replay is read as the first time, and isn't decoded again."""
        if len(self._known) == _MOST_FINGERPRINTS:
            del self._known[next(iter(self._known))]
        self._known[fingerprint] = reading

    def files_of(self, turns: Iterable[Turn]) -> ImageBytes:
        """The unsaved files that these turns name, which have to be written together with them."""
        if not self._unsaved:
            return {}
        named: set[str] = set()
        for turn in turns:
            named |= turn.context.image_digests()
        return self._in_memory(named)

    def mark_saved(self, turns: Iterable[Turn]) -> None:
        """Record that the store has the images of these turns now."""
        digests = self.files_of(turns)
        if not digests:
            return
        self._stored.update(digests)
        for fingerprint, file in list(self._unsaved.items()):
            if file.digest in digests:
                del self._unsaved[fingerprint]
                self._remember_name(fingerprint, file)

    async def read(self, digests: Collection[str]) -> ImageBytes:
        """The files of some of the session's images, whether they have been saved or not."""
        files = self._in_memory(digests)
        if others := set(digests) - files.keys():
            files |= await self._store.read(lambda shard: shard.image_bytes(others))
        return files

    def _in_memory(self, digests: Collection[str]) -> dict[str, bytes]:
        return {file.digest: file.data for file in self._unsaved.values() if file.digest in digests}

    def _remember_name(self, fingerprint: bytes, file: ImageFile) -> Image:
        image = Image(file.digest, file.width, file.height)
        self.remember(fingerprint, image)
        return image
