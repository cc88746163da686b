"""On PYTHONPATH, this stops any Python process from calling beyond loopback, and records it."""

import os
import sys

LOCAL = ("127.", "::1", "localhost", "::ffff:127.")


def record(line):
    with open(os.environ["NETGUARD_LOG"], "a") as log:  # noqa: PTH123
        log.write(line + "\n")


def guard(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event == "socket.getaddrinfo":
        host = arguments[0]
    else:
        return
    if host and not os.fsdecode(host).startswith(LOCAL):
        record(f"blocked {host} {sys.argv}")
        raise PermissionError(f"{host} is not loopback")


record(f"watching {os.getpid()}")
sys.addaudithook(guard)
