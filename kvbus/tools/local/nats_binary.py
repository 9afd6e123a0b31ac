"""Finds nats-server, or gets the distribution's own build."""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from kvbus.errors import KVBusError, describe

SETTING = "KVBUS_NATS_SERVER"
_SYSTEM_FOLDER = "/usr/sbin"
_APT_S = 300

_INSTALL = {
    "debian": "sudo apt-get install nats-server",
    "fedora": "sudo dnf install nats-server",
    "alpine": "sudo apk add nats-server",
}


def find(tell: Callable[[str], None], named: str | None = None) -> Path:
    """Look in the setting, on PATH, in /usr/sbin and in the user's cache, in that order."""
    if named := named or os.environ.get(SETTING):
        if (found := shutil.which(named)) is None:
            raise KVBusError(f"the nats-server that was asked for, {named!r}, is not a program")
        return Path(found)
    cached = _cache_folder() / "nats-server"
    for folder in (None, _SYSTEM_FOLDER, str(cached.parent)):
        if found := shutil.which("nats-server", path=folder):
            return Path(found)
    family = _distribution_family()
    if "debian" not in family:
        raise KVBusError(f"nats-server is not installed; get it with: {_install_command(family)}")
    tell(f"nats-server is not installed; unpacking the distribution's package into {cached.parent}")
    try:
        _unpack_debian_package(cached)
    except (OSError, subprocess.SubprocessError) as error:
        said = getattr(error, "stderr", None)
        why = said.strip().splitlines()[-1] if isinstance(said, str) and said else describe(error)
        raise KVBusError(
            f"could not unpack nats-server ({why}); get it with: {_install_command(family)}"
        ) from None
    return cached


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "kvbus"


def _distribution_family() -> list[str]:
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return []
    return [release["ID"], *release.get("ID_LIKE", "").split()]


def _install_command(family: list[str]) -> str:
    if sys.platform == "darwin":
        return "brew install nats-server"
    commands = (_INSTALL[name] for name in family[:2] if name in _INSTALL)
    return next(commands, "conda install -c conda-forge nats-server")


def _unpack_debian_package(target: Path) -> None:
    """Private package lists make this work without root, and leave the system's own alone."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        work = Path(scratch)
        (work / "lists/partial").mkdir(parents=True)
        (work / "cache/archives/partial").mkdir(parents=True)
        apt = ["apt-get", "-qq", f"-oDir::State::Lists={work}/lists", f"-oDir::Cache={work}/cache"]

        def run(*command: str | Path, check: bool = True) -> None:
            subprocess.run(
                command, cwd=work, check=check, capture_output=True, text=True, timeout=_APT_S
            )

        run(*apt, "update", check=False)  # an unrelated source may be down
        run(*apt, "download", "nats-server")
        run("dpkg", "-x", *work.glob("nats-server*.deb"), "root")
        (work / "root/usr/sbin/nats-server").replace(target)
