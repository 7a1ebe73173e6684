"""Processes that begin with torch and datasets imported, which is two thirds of the start of a training script.

They are not for a test of what is imported, in which order, or of a machine that lacks something.
"""

import atexit
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
# What the server's imports read. The rank is here so that each has its own hash seed, as under a real launcher.
_READ_EARLY = ("HF_", "MKL_", "OMP_", "PYTHON", "PYTORCH", "RANK", "TORCH", "TRITON")
_sockets = {}


def forking_python(environment):
    """The command to use in place of `python`, with that environment."""
    import torch

    if sys.platform != "linux" or torch.cuda.is_available():  # even asking for a GPU spoils CUDA for a fork
        return [sys.executable]
    paths = [path for path in environment["PYTHONPATH"].split(":") if not _is_imported_later(Path(path))]
    environment = environment | {"PYTHONPATH": ":".join(paths)}
    key = frozenset(item for item in environment.items() if item[0].startswith(_READ_EARLY)) - {("RANK", "0")}
    if key not in _sockets:
        _sockets[key] = _start_server(environment)
    return [sys.executable, "-IS", HERE / "client.py", _sockets[key]]


def _is_imported_later(folder):
    """Then it cannot change what the server imports, and one server does for every release."""
    return {package.parent.name for package in folder.glob("*/__init__.py")} in ({"trl"}, {"torchvision"})


def _start_server(environment):
    folder = tempfile.TemporaryDirectory()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address := f"{folder.name}/socket")
        listener.listen()
        server = subprocess.Popen(
            [sys.executable, "-P", HERE / "server.py", str(listener.fileno())],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
        )
    atexit.register(folder.cleanup)
    atexit.register(server.communicate)
    return address
