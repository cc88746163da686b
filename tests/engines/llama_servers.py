"""Finds the processes of llama-server that a test's launcher has started."""

from contextlib import suppress

import psutil


def llama_servers():
    found = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # Another child, such as a download, has just ended.
            if child.name() == "llama-server":
                found.append(child)
    return found
