"""The twins of the Recorder and of its feeds, for callers without an event loop."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Self

from recorder.groups import Estimator
from recorder.terms import DEFAULT_POLICY
from recorder.threads import LoopThread
from recorder.trajectory import Trajectory
from trainer_bridge.client.control import ClockKind, ListedSession, with_clock
from trainer_bridge.client.episode import Episode, OtherPolicies, PolicyErrors, Session, other_settings
from trainer_bridge.client.feed import Feed, FeedBatch, OnStale, OpenGroup, begin, close
from trainer_bridge.client.recorder import Recorder, control_of
from trainer_bridge.groups import RewardFunction

if TYPE_CHECKING:
    from gateway.backends.base import Backend


class BlockingFeed:
    """A `Feed` whose methods block. `BlockingRecorder.feed` gives one.

    Attributes:
        name: The name under which the gateway keeps the committed position.
    """

    def __init__(self, feed: Feed, thread: LoopThread) -> None:
        self.name = feed.name
        self._feed = feed
        self._thread = thread

    def take(
        self,
        count: int,
        *,
        wait: float = math.inf,
        max_lag: int | None = None,
        on_stale: OnStale = "wait",
        current_version: int | None = None,
        needs_spread: bool = False,
        scale: bool = True,
        reward_function: RewardFunction | None = None,
        estimator: Estimator = "grpo",
    ) -> FeedBatch[None]:
        """Wait for the next `count` groups, and download them.

        Args:
            count: How many groups the batch is to have.
            wait: The seconds after which a batch with fewer groups, or none, will do.
            max_lag: How many versions a group's oldest token may be behind. Other groups are skipped.
            on_stale: With `wait`, a begun group is waited for before it would go stale, and the producers are paced.
                `skip` gives groups as they end, and so loses the slow ones.
            current_version: The version that the lag is measured from. By default the one last announced or loaded.
            needs_spread: Whether to skip groups whose rewards are all equal, which give no gradient.
            scale: Whether advantages are divided by the standard deviation of the group's rewards.
            reward_function: As for `grpo_groups`. What it gives is stored as the named reward `trained`.
            estimator: `grpo`, `leave_one_out` or `reward_to_go`, as for `grpo_groups`.
        """
        taking = self._feed.take(
            count,
            wait=wait,
            max_lag=max_lag,
            on_stale=on_stale,
            current_version=current_version,
            needs_spread=needs_spread,
            scale=scale,
            reward_function=reward_function,
            estimator=estimator,
        )
        batch = self._thread.run(taking)
        return FeedBatch(batch.groups, batch.skipped, batch.position, self.commit, batch.skipped_groups)

    def commit(self, position: str) -> None:
        """Make a position the feed's. The groups before it no longer hold producers back, and may be pruned.

        Args:
            position: That of a batch. It may be earlier than the committed one.
        """
        self._thread.run(self._feed.commit(position))

    def set_ahead(self, groups: int | None) -> None:
        """Set how far producers may run ahead of the trainer. The gateway keeps the limit.

        Args:
            groups: Producers that name this feed wait while so many groups are begun and not committed. None lifts it.
        """
        self._thread.run(self._feed.set_ahead(groups))

    def state(self) -> dict[str, Any]:
        """Return the feed's state, as `GET /feeds/{name}` gives it: its `position`, `backlog`, `begun` and `ahead`."""
        return self._thread.run(self._feed.state())

    def delete(self) -> None:
        """Have the gateway forget the feed's position and limit. The groups stay."""
        self._thread.run(self._feed.delete())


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
        retry: bool = False,
        other_policies: OtherPolicies = (),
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
            retry: Whether you will open another session if this one is aborted. Its place in a group of a declared
                size is then kept, and `session.trajectory.retried` is true.
            other_policies: Names of further policies that play in the episode, each in a session that
                `session.of_policy` gives. Or, for each name, the settings in which its session differs, such as
                `adapter` and `limit_reward`, and a `feed` to wait for. Its group is named `GROUP/POLICY`.
            **options: The fields of `POST /sessions`, such as `sampling` and `metadata`.
        """
        control = control_of(self._recorder)
        options = with_clock({"group": group, "other_policies": other_policies, **options}, clock)
        episode = Episode(control, options, time_limit, limit_reward, policy_errors, retry)
        session = self._thread.run(episode.open())
        try:
            with episode.block():
                yield session
        except BaseException as error:
            if not self._thread.run(episode.close(error)):
                raise
        else:
            self._thread.run(episode.close(None))

    @contextmanager
    def group(
        self, size: int, *, name: str | None = None, feed: str | None = None, **options: Any
    ) -> Iterator[OpenGroup[AbstractContextManager[Session]]]:
        """Begin a group of `size` sessions, which is offered for training only once all of them have ended.

        Open each with `group.session()`. If the block ends before all have been opened, the group is incomplete.

        Args:
            size: How many members the group will have.
            name: Its name, which no other group in the store may have. By default it is random.
            feed: The name of a feed. Wait before beginning, while that feed's `ahead` groups are begun and not
                committed. Every feed of its policy gets the group, whichever is named.
            **options: Arguments of `session` for every member, such as `task`, `split` and `sampling`.
        """
        control = control_of(self._recorder)
        group: OpenGroup[AbstractContextManager[Session]] = OpenGroup(name, size, options, self.session)
        self._thread.run(begin(control, {"name": group.name, "size": size}, feed, options))
        try:
            with ExitStack() as others:
                for settings in other_settings({**options, "group": group.name}).values():
                    others.enter_context(self.group(size, name=settings.pop("group"), **settings))
                yield group
        except BaseException as error:
            self._thread.run(close(control, group.name, error))
            raise
        self._thread.run(close(control, group.name, None))

    def feed(self, name: str, *, after: str | None = None, policy: str | None = None) -> BlockingFeed:
        """Get a handle on a feed of complete groups. Nothing is sent to the gateway until its first call.

        Args:
            name: A letter or digit, then up to 127 of those or `._-`. Feeds of different names don't affect each other.
            after: The position of the last batch that was trained, as a checkpoint has it. By default the feed goes on
                from its committed position, and a new one starts with the oldest group.
            policy: The one whose groups the feed gives. By default it stays as it is, and a new feed follows `default`.
        """
        return BlockingFeed(self._recorder.feed(name, after=after, policy=policy), self._thread)

    def sessions(
        self, *, group: str | None = None, task: str | None = None, split: str | None = None, outcome: str | None = None
    ) -> list[ListedSession]:
        """List the gateway's sessions, oldest first and without their tokens.

        Args:
            group: Only those of this group.
            task: Only those of this task.
            split: Only those of `train`, or of `eval`.
            outcome: Only those that are `open`, `completed`, `truncated` or `aborted`.
        """
        return self._thread.run(self._recorder.sessions(group=group, task=task, split=split, outcome=outcome))

    def trajectory(self, session_id: str) -> Trajectory:
        """Download everything that has been recorded for one session, open or finished.

        Args:
            session_id: The session's id.
        """
        return self._thread.run(self._recorder.trajectory(session_id))

    def score(self, session_id: str, reward: float | None = None, **signals: Any) -> None:
        """Score a session that has been finished, from any process. A reward that it has already can't be changed.

        Args:
            session_id: The session's id.
            reward: Its score.
            **signals: `rewards`, `turn_rewards`, `untrained` or `metadata`, as a `Session` has them.
        """
        self._thread.run(self._recorder.score(session_id, reward, **signals))

    def policy(self, name: str = DEFAULT_POLICY) -> dict[str, Any]:
        """Return a policy's state, as `GET /policy` gives it: its `version`, its `engines`, whether it's `paused`.

        Args:
            name: The policy's.
        """
        return self._thread.run(self._recorder.policy(name))

    def pause(self, *, wait: bool = False, policy: str = DEFAULT_POLICY) -> dict[str, Any]:
        """Hold new engine calls for a weight update, and return the policy's state.

        Args:
            wait: Whether to return only once the calls that are running have ended.
            policy: The one to hold. The others go on.
        """
        return self._thread.run(self._recorder.pause(wait=wait, policy=policy))

    def resume(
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
        return self._thread.run(self._recorder.resume(version, adapter=adapter, check=check, policy=policy))

    def load_weights(self, source: str | os.PathLike[str] | Mapping[str, Any], version: str | int) -> None:
        """Give the embedded engine new weights.

        Args:
            source: A folder on the gateway's machine or, if the gateway runs in this process, a state dict.
            version: The label of these weights, which later tokens are recorded with.
        """
        self._thread.run(self._recorder.load_weights(source, version))

    def close(self) -> None:
        """Drop the connections, and stop the gateway if this recorder started it."""
        self._thread.run(self._recorder.close())
        self._thread.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
