"""The Recorder's twin for callers without an event loop."""

import os
from collections.abc import Coroutine, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self, TypeVar

from gateway.runtime.threads import LoopThread
from trainer_bridge.client.episode import Episode, PolicyErrors, Session
from trainer_bridge.client.recorder import Recorder

T = TypeVar("T")


class BlockingRecorder:
    """Runs a Recorder on a thread of its own, so any number of threads can share it. See `Recorder`."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._thread = LoopThread("tokentape-recorder")

    @classmethod
    def connect(cls, url: str, admin_key: str | None = None) -> Self:
        return cls(Recorder.connect(url, admin_key))

    @classmethod
    def embedded(cls, model: str | os.PathLike[str], **settings: Any) -> Self:
        return cls(Recorder.embedded(model, **settings))

    @property
    def url(self) -> str:
        return self._recorder.url

    @contextmanager
    def session(
        self,
        group: str | None = None,
        *,
        time_limit: float | None = None,
        limit_reward: float | None = 0.0,
        policy_errors: PolicyErrors = (),
        **settings: Any,
    ) -> Iterator[Session]:
        """Blocking code can't be interrupted, so at the time limit its requests begin to fail instead."""
        control = self._recorder._control
        episode = Episode(control, {"group": group, **settings}, time_limit, limit_reward, policy_errors)
        session = self._run(episode.open())
        try:
            yield session
        except BaseException as error:
            if not self._run(episode.close(error)):
                raise
        else:
            self._run(episode.close(None))

    def pause(self, *, wait: bool = False) -> dict[str, Any]:
        return self._run(self._recorder.pause(wait=wait))

    def resume(self, version: str | int | None = None, *, check: bool = False) -> dict[str, Any]:
        return self._run(self._recorder.resume(version, check=check))

    def load_weights(self, source: str | os.PathLike[str] | Mapping[str, Any], version: str | int) -> None:
        self._run(self._recorder.load_weights(source, version))

    def close(self) -> None:
        self._run(self._recorder.close())
        self._thread.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return self._thread.submit(work).result()
