"""The tasks of `--harbor`: each folder of a Harbor dataset, played by one of Harbor's agents."""

import logging
from dataclasses import dataclass
from pathlib import Path

from recorder.errors import TokentapeError
from tokentape.runs.ending import Ending
from trainer_bridge.client.control import Json
from trainer_bridge.client.recorder import Recorder
from trainer_bridge.client.rollouts import Agent, run_agent


@dataclass(frozen=True, slots=True)
class HarborTask:
    """A row of `harbor_tasks`, and the agent function that plays it."""

    row: Json
    agent: Agent

    @property
    def id(self) -> str:
        """The name of the task's folder."""
        return str(self.row["id"])

    @property
    def metadata(self) -> Json:
        """Where the task lies."""
        return {"harbor_task": self.row["label"]}

    async def play(self, recorder: Recorder, options: Json, index: int, retry: bool) -> Ending:
        """Run one trial in a new session."""
        session = await run_agent(recorder, self.agent, self.row, retry=retry, **options)
        log_folder = Path(session.metadata["log_folder"]) if "log_folder" in session.metadata else None
        return Ending.of(session, log_folder)


def checked_harbor_tasks(
    folder: Path, agent: str | None, config: Json, reward: str | None, log_folder: Path
) -> list[HarborTask]:
    """Check the tasks, the agent and the environment. The arguments are those of `harbor_agent`."""
    try:
        from trainer_bridge.harbor import harbor_agent, harbor_tasks
    except ModuleNotFoundError as error:
        raise TokentapeError(
            "--harbor needs Python 3.12 or later and the extra, as in pip install '.[harbor]', in an environment "
            f"without vLLM or SGLang: {error}."
        ) from None

    # Each trial writes its debugging lines to a file of its own, and would send them to the terminal as well.
    logging.getLogger("harbor").propagate = False
    rows = harbor_tasks(folder)
    play = harbor_agent(agent, config=config | {"trials_dir": log_folder}, reward=reward)
    return [HarborTask(row, play) for row in rows]
