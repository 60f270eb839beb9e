"""The game's environment: a process that knows the secret number, and answers each guess with its error."""

import signal
import sys

if __name__ == "__main__":
    secret = int(sys.argv[1])
    for line in sys.stdin:
        if "--crash" in sys.argv:
            signal.raise_signal(signal.SIGKILL)  # As a sandbox that runs out of memory would end.
        print(int(line) - secret, flush=True)
