"""Runs one program, and ends all that descends from it once `tokentape run` hangs up, or dies.

It is a script that imports nothing of Tokentape's, so that it starts quickly. Its standard input is a socket to the
run, on which it writes two lines: the program's process id, or why there is none; and later its exit status.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading

_RUN = 0
_PR_SET_CHILD_SUBREAPER = 36


def _keep(command: list[str]) -> None:
    if sys.platform == "linux":
        # Orphans now become this process's children, so a daemon can't get away by leaving its process group.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # One that is meant for every process mustn't end this one first.
    try:
        program = os.posix_spawnp(
            command[0],
            command,
            os.environ,
            file_actions=[(os.POSIX_SPAWN_OPEN, _RUN, os.devnull, os.O_RDONLY, 0)],
            setsid=True,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these, and the program would inherit that.
        )
    except OSError as error:
        _tell(error)
        return
    _tell(program)
    reaper = threading.Thread(target=_reap, args=[program], daemon=True)
    reaper.start()
    with contextlib.suppress(OSError):
        os.read(_RUN, 1)
    _kill(-program)
    reaper.join(0.02)
    while reaper.is_alive() and sum(map(_kill, _children())):
        reaper.join(0.02)
    reaper.join(1)


def _reap(program: int) -> None:
    """Returns when no descendant is left."""
    with contextlib.suppress(ChildProcessError):
        while True:
            ended, status = os.wait()
            if ended == program:
                _tell(os.waitstatus_to_exitcode(status))


def _children() -> list[int]:
    children = []
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):  # noqa: PTH208
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:  # noqa: PTH123
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(name))
    return children


def _kill(process: int) -> bool:
    try:
        os.kill(process, signal.SIGKILL)
    except OSError:  # It has ended, or is another user's.
        return False
    return True


def _tell(news: object) -> None:
    with contextlib.suppress(OSError):
        os.write(_RUN, f"{news}\n".encode())


if __name__ == "__main__":
    _keep(sys.argv[1:])
