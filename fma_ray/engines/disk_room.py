"""Whether the disk has room for a weight image. Both an engine and its launcher ask this."""

import errno
import shutil
from pathlib import Path

from fma_ray.units import format_bytes

_HEADROOM_BYTES = 2**30  # An image leaves this much of the disk free, for logs and downloads.


def require(directory: Path, image_bytes: int) -> None:
    """Make `directory`, and raise OSError unless an image of this size fits in it."""
    directory.mkdir(parents=True, exist_ok=True)
    free_bytes = shutil.disk_usage(directory).free
    needed_bytes = image_bytes + _HEADROOM_BYTES
    if free_bytes < needed_bytes:
        raise OSError(
            errno.ENOSPC,
            f"{directory} has {format_bytes(free_bytes)} free, "
            f"and the weight image needs {format_bytes(needed_bytes)}",
        )
