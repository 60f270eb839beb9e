"""The process behind `forks.Fork`. It is given a socket for its orders, with which it ends, and modules to import."""

import gc
import importlib
import os
import runpy
import signal
import socket
import sys
from multiprocessing.connection import Connection


def fork_for_each(orders):
    """Returns only in a new process, with the descriptors of its socket and its three streams."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(orders, 1, 4)[1]:
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return descriptors
        for descriptor in descriptors:
            os.close(descriptor)
    sys.exit()


def fork_and_watch(reports):
    """Returns only in a new process. This one stays behind to report that one's exit status."""
    if pid := os.fork():
        _, status = os.waitpid(pid, 0)
        reports.send(os.waitstatus_to_exitcode(status))
        os._exit(0)


def main():
    gc.disable()
    for name in sys.argv[2:]:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()

    with socket.socket(fileno=int(sys.argv[1])) as orders:
        line, *streams = fork_for_each(orders)
    with Connection(line) as reports:
        arguments, folder, environment, starts_new_session = reports.recv()
        fork_and_watch(reports)
        if starts_new_session:
            os.setsid()
        reports.send(os.getpid())

    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path.insert(0, str(folder))
    if arguments[0] == "-m":
        _, module, *sys.argv[1:] = arguments
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    else:
        sys.argv[:] = arguments
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    main()
