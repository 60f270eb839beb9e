"""The Recorder: a trainer's handle on a gateway, whether that runs elsewhere or in this process."""

import asyncio
import functools
import os
import secrets
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
)
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Concatenate, Generic, Literal, ParamSpec, Self, TypeVar
from urllib.parse import urlencode
from weakref import WeakKeyDictionary

from recorder.errors import SetupError, TokentapeError
from recorder.lazy import resolve
from recorder.terms import DEFAULT_POLICY
from recorder.threads import LoopThread
from recorder.trajectory import Trajectory
from trainer_bridge.client.control import Control, ListedSession, other_settings
from trainer_bridge.client.episode import (
    Episode,
    OtherPolicies,
    PolicyErrors,
    Session,
    episode_of,
    plain_signals,
)
from trainer_bridge.client.feed import Feed, FeedBatch

if TYPE_CHECKING:
    from gateway.backends.base import Backend
    from gateway.launch import BackgroundGateway


P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class OpenGroup(Generic[T]):
    """A group of a declared size, whose sessions are being sampled. `Recorder.group` gives one.

    Attributes:
        name: The group's name in the store, in exports and in feeds.
        size: How many members it has to get.
    """

    name: str
    size: int
    _options: Mapping[str, Any] = field(repr=False, compare=False)
    _open_session: Callable[..., T] = field(repr=False)

    def session(self, **options: Any) -> T:
        """Open one member's session, as the recorder's own `session` does.

        Args:
            **options: Arguments of `Recorder.session`, in addition to the group's or in their place.
        """
        return self._open_session(self.name, group_size=self.size, **{**self._options, **options})


class Recorder:
    """Opens sessions for a trainer's agents, and tells the gateway of weight updates.

    Get one from `connect` or `embedded`. It is ready at once, and belongs to one event loop. `async with` closes it:

        async with Recorder.connect(url) as recorder:
            async with recorder.session(group="task-17") as session:
                session.reward = await agent(session, task)
            groups = grpo_groups([session.trajectory])
    """

    def __init__(self, control: Control, gateway: "BackgroundGateway | None" = None) -> None:
        self._control = control
        self._gateway = gateway

    @classmethod
    def connect(cls, url: str, admin_key: str | None = None) -> Self:
        """Use a gateway that runs elsewhere. Nothing is sent to it until the first call.

        Args:
            url: The gateway's address, such as `http://127.0.0.1:8400`.
            admin_key: The `--admin-key` that it was started with, if any.
        """
        return cls(Control(url, admin_key))

    @classmethod
    def embedded(
        cls, model: str | os.PathLike[str], *, own_engines: "Mapping[str, Backend] | None" = None, **flags: Any
    ) -> Self:
        """Start a gateway on a thread of this process, with a free port and shard and an admin key of its own.

        Args:
            model: A Hugging Face name or a folder, which gives the tokenizer and the chat template. Its weights are
                loaded only if there is no other engine.
            own_engines: Engines that have no address, as objects that fit `gateway.backends.Backend`, each under the
                name that the policy's state is to show. The gateway starts them, calls them on its own event loop,
                and closes them.
            **flags: The flags of `tokentape serve`, such as `engine`, `store` and `advertise`.
        """
        # A program that only connects is spared the import of the server.
        from gateway.launch import BackgroundGateway
        from gateway.settings import GatewaySettings

        if own_engines is not None and not isinstance(own_engines, Mapping):
            raise TokentapeError("own_engines takes backends by name, such as {'mine': backend}.")
        defaults = {"port": 0, "admin_key": secrets.token_urlsafe(24)}
        settings = GatewaySettings.from_flags({**defaults, "model": os.fspath(model), **flags})
        gateway = BackgroundGateway.start(settings, own_engines)
        local_url = gateway.url.replace("//0.0.0.0:", "//127.0.0.1:")
        return cls(Control(local_url, settings.admin_key), gateway)

    @property
    def url(self) -> str:
        """The address at which this process reaches the gateway. The viewer is under `/ui` there."""
        return self._control.url

    @asynccontextmanager
    async def session(
        self,
        /,
        group: str | None = None,
        *,
        time_limit: float | None = None,
        clock: Literal["wall", "agent"] | None = None,
        limit_reward: float | None = 0.0,
        policy_errors: PolicyErrors = (),
        retry: bool = False,
        other_policies: OtherPolicies = (),
        **options: Any,
    ) -> AsyncIterator[Session]:
        """Open a session for one episode. When the block ends, it is finished and its trajectory arrives.

        The time limit, a framework's own limit such as `MaxTurnsExceeded`, or one of `policy_errors` ends the session
        as truncated, and the exception goes no further. It is aborted all the same if the gateway saw a fault that
        isn't the policy's. Any other exception is put to the gateway. If the policy explains it, as after a cut reply
        or a context overflow, the session is truncated and the exception is logged. Otherwise the session is aborted
        and the exception is raised on.

        Args:
            group: The name shared by the sessions whose rewards are compared. Without one, the session stands alone.
            time_limit: The seconds after which the block is cancelled.
            clock: `"wall"` charges the time limit for all time but pauses, outages and the gateway's restarts.
                `"agent"` also spares it the main conversation's waits for replies. None leaves it to the gateway,
                whose default is `"wall"`.
            limit_reward: The reward of a session that ran into a limit before its own reward was set.
            policy_errors: Exceptions that are the policy's fault, as classes or as names like `builtins:KeyError`.
            retry: Whether you will open another session if this one is aborted. Its place in a group of a declared
                size is then kept, and `session.trajectory.retried` is true.
            other_policies: Names of further policies that play in the episode, each in a session that
                `session.of_policy` gives. Or, for each name, the settings in which its session differs, such as
                `adapter` and `limit_reward`, and a `feed` to wait for, whose trainer mustn't wait for another
                feed's take. Its group is named `GROUP/POLICY`.
            **options: The fields of `POST /sessions`, such as `sampling` and `metadata`.
        """
        options |= {"group": group, "other_policies": other_policies}
        if clock is not None:
            options["clock"] = clock
        async with Episode(self._control, options, time_limit, limit_reward, policy_errors, retry).playing() as session:
            yield session

    @asynccontextmanager
    async def group(
        self, size: int, *, name: str | None = None, feed: str | None = None, **options: Any
    ) -> AsyncIterator[OpenGroup[AbstractAsyncContextManager[Session]]]:
        """Begin a group of `size` sessions, which is offered for training only once all of them have ended.

        Open each with `group.session()`. If the block ends before all have been opened, the group is incomplete.

        Args:
            size: How many members the group will have.
            name: Its name, which no other group in the store may have. By default it is random.
            feed: The name of a feed. Wait before beginning, while that feed's `ahead` groups are begun and not
                committed. Every feed of its policy gets the group, whichever is named.
            **options: Arguments of `session` for every member, such as `task`, `split` and `sampling`.
        """
        name = secrets.token_hex(8) if name is None else name
        await self._control.begin_group({"name": name, "size": size}, feed, options)
        try:
            async with AsyncExitStack() as others:
                for settings in other_settings({**options, "group": name}).values():
                    await others.enter_async_context(self.group(size, name=settings.pop("group"), **settings))
                yield OpenGroup(name, size, options, self.session)
        except BaseException:
            await self._control.give_up_group(name)
            raise
        await self._control.close_group(name)

    def feed(self, name: str, *, after: str | None = None, policy: str | None = None) -> Feed:
        """Get a handle on a feed of complete groups. Nothing is sent to the gateway until its first call.

        Args:
            name: A letter or digit, then up to 127 of those or `._-`. Feeds of different names don't affect each other.
            after: The position of the last batch that was trained, as a checkpoint has it. By default the feed goes on
                from its committed position, and a new one starts with the oldest group.
            policy: The one whose groups the feed gives. By default it stays as it is, and a new feed follows `default`.
        """
        return Feed(self._control, name, after, policy)

    async def sessions(
        self, *, group: str | None = None, task: str | None = None, split: str | None = None, outcome: str | None = None
    ) -> list[ListedSession]:
        """List the gateway's sessions, oldest first and without their tokens.

        Args:
            group: Only those of this group.
            task: Only those of this task.
            split: Only those of `train`, or of `eval`.
            outcome: Only those that are `open`, `completed`, `truncated` or `aborted`.
        """
        listed = self._control.sessions(group=group, task=task, split=split, outcome=outcome)
        return sorted([session async for session in listed], key=lambda session: session.created_at)

    async def trajectory(self, session_id: str) -> Trajectory:
        """Download everything that has been recorded for one session, open or finished.

        Args:
            session_id: The session's id.
        """
        return await self._control.trajectory(session_id)

    async def score(self, /, session_id: str, reward: float | None = None, **signals: Any) -> None:
        """Score a session that has been finished, from any process. A reward that it has already can't be changed.

        Args:
            session_id: The session's id.
            reward: Its score.
            **signals: `rewards`, `turn_rewards`, `untrained` or `metadata`, as a `Session` has them.
        """
        await self._control.score(session_id, reward, signals | plain_signals(signals))

    async def policy(self, name: str = DEFAULT_POLICY) -> dict[str, Any]:
        """Return a policy's state, as `GET /policy` gives it: its `version`, its `engines`, whether it's `paused`.

        Args:
            name: The policy's.
        """
        return await self._control.json(f"/policy?{urlencode({'policy': name})}")

    async def pause(self, *, wait: bool = False, policy: str = DEFAULT_POLICY) -> dict[str, Any]:
        """Hold new engine calls for a weight update, and return the policy's state.

        Args:
            wait: Whether to return only once the calls that are running have ended.
            policy: The one to hold. The others go on.
        """
        return await self._control.json("/policy/pause", {"wait": wait, "policy": policy})

    async def resume(
        self,
        version: str | int | None = None,
        *,
        adapter: str | None = None,
        check: bool = False,
        policy: str = DEFAULT_POLICY,
    ) -> dict[str, Any]:
        """Let engine calls go on after a weight update, and return the policy's state.

        Args:
            version: The label of the new weights, which later tokens are recorded with.
            adapter: The LoRA adapter that holds them, or their `tinker://` path. It is sampled until the next version.
            check: Whether to test the engines first. The state's `failed` names those that didn't pass.
            policy: The one whose weights these are.
        """
        asked = {"version": version, "adapter": adapter, "check": check, "policy": policy}
        return await self._control.json("/policy/resume", asked)

    async def load_weights(self, source: str | os.PathLike[str] | Mapping[str, Any], version: str | int) -> None:
        """Give the embedded engine new weights.

        Args:
            source: A folder on the gateway's machine or, if the gateway runs in this process, a state dict.
            version: The label of these weights, which later tokens are recorded with.
        """
        if not isinstance(source, Mapping):
            await self._control.json("/policy/weights", {"path": os.fspath(source), "version": version})
        elif self._gateway and not self._gateway.has_workers:
            await asyncio.wrap_future(self._gateway.load_weights(source, str(version)))
        else:
            raise TokentapeError(
                "A state dict can only go to an embedded gateway's own engine. Save it, and give the folder."
            )

    async def close(self) -> None:
        """Drop the connections, and stop the gateway if this Recorder started it."""
        await self._control.close()
        if self._gateway:
            await asyncio.to_thread(self._gateway.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _blocking(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Any, P], T]:
    """Make a method that runs this one of its `_twin`'s on its `_thread`, with the same arguments and docstring."""

    @functools.wraps(method)
    def blocking(self: Any, /, *given: P.args, **named: P.kwargs) -> T:
        result: T = self._thread.run(getattr(self._twin, method.__name__)(*given, **named))
        return result

    return blocking


def _with_arguments_of(
    method: Callable[Concatenate[Any, P], object],
) -> Callable[[Callable[..., T]], Callable[Concatenate[Any, P], T]]:
    """Show type checkers and `help` the arguments of the method to which another passes all of its own."""
    return functools.wraps(method, assigned=())


class BlockingFeed:
    """Every method of a `Feed`, blocking, and its `name`. `BlockingRecorder.feed` gives one."""

    def __init__(self, feed: Feed, thread: LoopThread) -> None:
        self.name = feed.name
        self._twin = feed
        self._thread = thread

    @_with_arguments_of(Feed.take)
    def take(self, count: int, **settings: Any) -> FeedBatch[None]:
        """As `Feed.take`. The batch's `commit` blocks too."""
        batch = self._thread.run(self._twin.take(count, **settings))
        return FeedBatch(batch.groups, batch.skipped, batch.position, self.commit, batch.skipped_groups)

    commit = _blocking(Feed.commit)
    set_ahead = _blocking(Feed.set_ahead)
    state = _blocking(Feed.state)
    delete = _blocking(Feed.delete)


class BlockingRecorder:
    """Every method of a `Recorder`, blocking, for code that isn't async. Any number of threads can share one.

    Args:
        recorder: A Recorder that no event loop has used yet. It is run on a thread of its own, and closed with this.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._twin = recorder
        self._thread = LoopThread("tokentape-recorder")

    @classmethod
    def connect(cls, url: str, admin_key: str | None = None) -> Self:
        """As `Recorder.connect`."""
        return cls(Recorder.connect(url, admin_key))

    @classmethod
    def embedded(cls, model: str | os.PathLike[str], **flags: Any) -> Self:
        """As `Recorder.embedded`."""
        return cls(Recorder.embedded(model, **flags))

    @property
    def url(self) -> str:
        """As `Recorder.url`."""
        return self._twin.url

    @_with_arguments_of(Recorder.session)
    @contextmanager
    def session(self, group: str | None = None, **settings: Any) -> Iterator[Session]:
        """As `Recorder.session`. Blocking code can't be cancelled, so from the `time_limit` on its requests fail."""
        with self._entered(self._twin.session(group, **settings)) as session, episode_of(session).block():
            yield session

    @contextmanager
    def group(
        self, size: int, *, name: str | None = None, feed: str | None = None, **options: Any
    ) -> Iterator[OpenGroup[AbstractContextManager[Session]]]:
        """As `Recorder.group`."""
        with self._entered(self._twin.group(size, name=name, feed=feed, **options)) as group:
            yield OpenGroup(group.name, size, options, self.session)

    def feed(self, name: str, *, after: str | None = None, policy: str | None = None) -> BlockingFeed:
        """As `Recorder.feed`."""
        return BlockingFeed(self._twin.feed(name, after=after, policy=policy), self._thread)

    sessions = _blocking(Recorder.sessions)
    trajectory = _blocking(Recorder.trajectory)
    score = _blocking(Recorder.score)
    policy = _blocking(Recorder.policy)
    pause = _blocking(Recorder.pause)
    resume = _blocking(Recorder.resume)
    load_weights = _blocking(Recorder.load_weights)

    def close(self) -> None:
        """As `Recorder.close`."""
        self._thread.run(self._twin.close())
        self._thread.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _entered(self, block: AbstractAsyncContextManager[T]) -> Iterator[T]:
        with ExitStack() as stack:
            entered = self._thread.run(block.__aenter__())
            stack.push(lambda *error: self._thread.run(block.__aexit__(*error)))
            yield entered


def control_of(recorder: Recorder) -> Control:
    """Give the rest of this package a Recorder's control client, which is no part of the public API."""
    return recorder._control


StartEmbedded = Callable[[dict[str, Any]], Recorder]
"""Starts a gateway from the environment's flags, to which a trainer's module adds its model and engines."""

_BY_LOOP: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[Hashable, asyncio.Future[Recorder]]] = WeakKeyDictionary()


def recorder_from_env() -> Recorder:
    """Make the Recorder that the environment asks for. The first of these that is set decides:

    1. `TOKENTAPE_RECORDER=module:callable` names a function that returns one.
    2. `TOKENTAPE_URL` names a running gateway, whose key is `TOKENTAPE_ADMIN_KEY`.
    3. `TOKENTAPE_MODEL` starts a gateway in this process. Any flag of `tokentape serve` is set as `TOKENTAPE_<FLAG>`.
    """
    return _from_env(_start_from_flags_alone)


async def loop_recorder(start_embedded: StartEmbedded, engines: Hashable = None) -> Recorder:
    """Return the running loop's one Recorder for these `engines`, such as a router's URL, however many ask at once.

    It lasts as long as the process. It is chosen as by `recorder_from_env`, and `start_embedded` is called only if the
    environment names no other.
    """
    recorders = _BY_LOOP.setdefault(asyncio.get_running_loop(), {})
    if engines not in recorders:
        recorders[engines] = asyncio.ensure_future(asyncio.to_thread(_from_env, start_embedded))
    try:
        return await asyncio.shield(recorders[engines])
    except Exception:
        recorders.pop(engines, None)
        raise


def _from_env(start_embedded: StartEmbedded) -> Recorder:
    if name := os.environ.get("TOKENTAPE_RECORDER"):
        make_recorder = resolve(name, "TOKENTAPE_RECORDER")
        recorder = make_recorder()
        if not isinstance(recorder, Recorder):
            raise TokentapeError(f"TOKENTAPE_RECORDER={name} has to give a Recorder, and gave {recorder!r}.")
        return recorder
    if url := os.environ.get("TOKENTAPE_URL"):
        return Recorder.connect(url, os.environ.get("TOKENTAPE_ADMIN_KEY"))
    from gateway.settings import flags_from_environment

    return start_embedded(flags_from_environment())


def _start_from_flags_alone(flags: dict[str, Any]) -> Recorder:
    if "model" not in flags:
        raise SetupError("An embedded gateway needs a model. Set TOKENTAPE_MODEL, or TOKENTAPE_URL for a running one.")
    return Recorder.embedded(**flags)
