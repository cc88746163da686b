"""Writes a ConfigMap's or a Secret's files in the steps that a kubelet takes."""

import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path


def project(directory: Path, entries: Mapping[str, str]) -> None:
    """Write a new directory, and swap the link `..data`, through which each entry's link goes."""
    data = directory / "..data"
    old = data.resolve() if data.exists() else None
    new = directory / f"..{secrets.token_hex(4)}"
    new.mkdir(parents=True)
    for name, text in entries.items():
        (new / name).write_text(text)
    (directory / "..data_tmp").symlink_to(new.name)
    (directory / "..data_tmp").replace(data)
    for name in entries:
        if not (directory / name).is_symlink():
            (directory / name).unlink(missing_ok=True)
            (directory / name).symlink_to(f"..data/{name}")
    if old:
        for name in {path.name for path in old.iterdir()} - entries.keys():
            (directory / name).unlink()
        shutil.rmtree(old)
