"""Where an engine's weights can be. The scheduler, the launcher and the engines all use these."""

from enum import StrEnum, auto

# The name of every host image, by which /proc shows it among a process's files and mappings.
HOST_IMAGE_NAME = "fma-weights"


class Tier(StrEnum):
    DEVICE = auto()
    HOST = auto()  # In an image in host memory.
    DISK = auto()  # In an image on the node's disk.
