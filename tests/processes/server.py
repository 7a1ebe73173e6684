"""Import what every training process needs, once, and fork a process for each `client.py` that connects.

    python -P server.py LISTENING_DESCRIPTOR

It imports nothing that a rule rewrites, so a fork can still call `patch_all` first. It ends when its input closes.
"""

import contextlib
import gc
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import threading
import types

ENVIRONMENT = dict(os.environ)
LIBRARIES = [path for path in sys.path if path not in ENVIRONMENT["PYTHONPATH"].split(os.pathsep)]


def preload():
    import datasets  # noqa: F401
    import torch._dynamo

    assert not {"patchkit", "transformers", "trl"} & sys.modules.keys() and not torch.cuda.is_initialized()
    gc.freeze()


def reap(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def accept(listener):
    """Returns only in a fork, with its client."""
    signal.signal(signal.SIGCHLD, reap)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return client
        client.close()
    os._exit(0)


def supervise(process, client):
    """Tell the client how the process ended, or kill the process if the client ends first."""

    def kill_if_abandoned():
        client.recv(1)
        os.kill(process, signal.SIGKILL)

    threading.Thread(target=kill_if_abandoned, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
    with contextlib.suppress(ConnectionError):
        client.send(marshal.dumps(status))
    os._exit(0)


def take_over(client):
    """Assume its streams, folder and environment. Returns its arguments."""
    request, streams, *_ = socket.recv_fds(client, 1 << 20, 3)
    if process := os.fork():
        supervise(process, client)
    client.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    arguments, folder, environment = marshal.loads(request)
    os.chdir(folder)
    set_by_imports = dict(os.environ.items() - ENVIRONMENT.items())
    os.environ.clear()
    os.environ.update(environment | set_by_imports)
    sys.path[:] = [*environment["PYTHONPATH"].split(os.pathsep), *LIBRARIES]
    sys.modules["torch"].default_generator.seed()  # or all forks would draw the same numbers
    sys.modules["numpy"].random.seed()
    return arguments


def run(first, *rest):
    """As `python` would."""
    if first == "-c":
        sys.argv[:], sys.path[:0] = [first, *rest[1:]], [""]
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(rest[0], vars(main))
    elif first == "-m":
        sys.argv[:], sys.path[:0] = rest, [os.getcwd()]
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:], sys.path[:0] = [first, *rest], [os.path.dirname(os.path.realpath(first))]
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    preload()
    run(*take_over(accept(socket.socket(fileno=int(sys.argv[1])))))
