"""The Recorder's twin for callers without an event loop."""

import os
from collections.abc import Coroutine, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar

from gateway.runtime.threads import LoopThread
from trainer_bridge.client.control import ClockKind, with_clock
from trainer_bridge.client.episode import Episode, PolicyErrors, Session
from trainer_bridge.client.recorder import Recorder, control_of

if TYPE_CHECKING:
    from gateway.backends.base import Backend

T = TypeVar("T")


class BlockingRecorder:
    """A Recorder whose methods block, for code that isn't async. Any number of threads can share one.

    Args:
        recorder: A Recorder that no event loop has used yet. It is run on a thread of its own, and closed with this.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._thread = LoopThread("tokentape-recorder")

    @classmethod
    def connect(cls, url: str, admin_key: str | None = None) -> Self:
        """Use a gateway that runs elsewhere.

        Args:
            url: The gateway's address, such as `http://127.0.0.1:8400`.
            admin_key: The `--admin-key` that it was started with, if any.
        """
        return cls(Recorder.connect(url, admin_key))

    @classmethod
    def embedded(
        cls, model: str | os.PathLike[str], *, own_engines: "Mapping[str, Backend] | None" = None, **flags: Any
    ) -> Self:
        """Start a gateway in this process, as `Recorder.embedded` does.

        Args:
            model: A Hugging Face name or a folder.
            own_engines: Objects that fit `gateway.backends.Backend`, by name, to sample from.
            **flags: The flags of `tokentape serve`, such as `engine`, `store` and `advertise`.
        """
        return cls(Recorder.embedded(model, own_engines=own_engines, **flags))

    @property
    def url(self) -> str:
        """The address at which this process reaches the gateway. The viewer is under `/ui` there."""
        return self._recorder.url

    @contextmanager
    def session(
        self,
        group: str | None = None,
        *,
        time_limit: float | None = None,
        clock: ClockKind | None = None,
        limit_reward: float | None = 0.0,
        policy_errors: PolicyErrors = (),
        **options: Any,
    ) -> Iterator[Session]:
        """Open a session for one episode. It ends with the block, by the rules of `Recorder.session`.

        Args:
            group: The name shared by the sessions whose rewards are compared. Without one, the session stands alone.
            time_limit: The seconds after which the agent's requests fail, since blocking code can't be interrupted.
            clock: `"wall"` charges the time limit for all time but pauses, outages and the gateway's restarts.
                `"agent"` also spares it the main conversation's waits for replies. None leaves it to the gateway,
                whose default is `"wall"`.
            limit_reward: The reward of a session that ran into a limit before its own reward was set.
            policy_errors: Exceptions that are the policy's fault, as classes or as names like `builtins:KeyError`.
            **options: The fields of `POST /sessions`, such as `sampling` and `metadata`.
        """
        control = control_of(self._recorder)
        options = with_clock({"group": group, **options}, clock)
        episode = Episode(control, options, time_limit, limit_reward, policy_errors)
        session = self._run(episode.open())
        try:
            yield session
        except BaseException as error:
            if not self._run(episode.close(error)):
                raise
        else:
            self._run(episode.close(None))

    def policy(self) -> dict[str, Any]:
        """Return the policy's state, as `GET /policy` gives it: its `version`, its `engines`, whether it's `paused`."""
        return self._run(self._recorder.policy())

    def pause(self, *, wait: bool = False) -> dict[str, Any]:
        """Hold new engine calls for a weight update, and return the policy's state.

        Args:
            wait: Whether to return only once the calls that are running have ended.
        """
        return self._run(self._recorder.pause(wait=wait))

    def resume(self, version: str | int | None = None, *, check: bool = False) -> dict[str, Any]:
        """Let engine calls go on after a weight update, and return the policy's state.

        Args:
            version: The label of the new weights, which later tokens are recorded with.
            check: Whether to test the engines first. The state's `failed` names those that didn't pass.
        """
        return self._run(self._recorder.resume(version, check=check))

    def load_weights(self, source: str | os.PathLike[str] | Mapping[str, Any], version: str | int) -> None:
        """Give the embedded engine new weights.

        Args:
            source: A folder on the gateway's machine or, if the gateway runs in this process, a state dict.
            version: The label of these weights, which later tokens are recorded with.
        """
        self._run(self._recorder.load_weights(source, version))

    def close(self) -> None:
        """Drop the connections, and stop the gateway if this recorder started it."""
        self._run(self._recorder.close())
        self._thread.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return self._thread.submit(work).result()
