"""A replica's process. It reads its settings from its parent, answers with one line, and ends when its parent does."""

import os
import pickle
import signal
import socket
import sys
import threading
import time

from gateway.replicas.local import READY
from gateway.runtime import logs
from gateway.runtime.process import serve_until_signalled
from gateway.server.app import running_gateway
from recorder.errors import TokentapeError

_ORPHAN_SECONDS = 2.0


def main() -> None:
    """Serve on the socket that the parent passed down, and print `READY` or the reason why that failed."""
    settings, number, descriptor = pickle.load(sys.stdin.buffer)
    logs.configure(settings.log_format, number)
    threading.Thread(target=_stop_with_the_parent, daemon=True).start()
    try:
        gateway = running_gateway(settings, listener=socket.socket(fileno=descriptor))
        serve_until_signalled(gateway, lambda _: print(READY, flush=True))
    except TokentapeError as error:
        one_line = " ".join(str(error).split())
        print(one_line, flush=True)


def _stop_with_the_parent() -> None:
    """Stop this process once its standard input closes, which happens however the parent ends.

    There is no full drain: nobody is left to end a pause, and the next front needs the shard. A turn that is still
    running after a moment is lost to a crash, as it would be in a single gateway that was killed.
    """
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_ORPHAN_SECONDS)
    os._exit(1)
