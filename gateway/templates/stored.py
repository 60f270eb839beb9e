"""The vocabularies that a store keeps, with which a reader turns its ids back into text."""

from gateway.templates.files import load_model_files
from gateway.templates.model import ChatModel
from gateway.templates.vocabulary import Vocabulary
from recorder.sources import Source


class Vocabularies(dict[str, Vocabulary]):
    """The vocabularies of a store's sessions, by digest. Each is loaded from the store's copy on first use."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def adopt(self, served: ChatModel | None) -> None:
        """Use the vocabulary that a gateway has already loaded, since loading it again would hold up every thread."""
        if served:
            self[served.digest] = served.vocabulary

    def __missing__(self, digest: str) -> Vocabulary:
        return self.setdefault(digest, Vocabulary(load_model_files(str(self._source.model_folder(digest)))))
