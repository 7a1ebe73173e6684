"""Behave as `python ARGUMENTS...`, while a fork of `server.py` does the work.

python -IS client.py SOCKET ARGUMENTS...
"""

import marshal
import os
import socket
import sys

if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(sys.argv[1])
        socket.send_fds(server, [marshal.dumps((sys.argv[2:], os.getcwd(), dict(os.environ)))], [0, 1, 2])
        status = marshal.loads(server.recv(64))
    sys.exit(status if status >= 0 else f"killed by signal {-status}")
