"""The host's public settings, which programs under /usr can't do without. No secret is among them.

The names cover the Debian, Red Hat and Arch families. A file that people put credentials in is left out even though
all can read it: gitconfig, pip.conf, npmrc, Maven's settings.xml, php.ini, Renviron.site, environment and profile.d.
"""

from __future__ import annotations

import os
import stat
import time

from governor._linux.files import entries_of
from governor._policy.hidden import matches

_FOLDERS = ("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
HARDWARE = ("/sys/devices/system/cpu",)
_IN_ETC = (
    # The loader, the clock, and what says which system this is.
    "ld.so.cache alternatives localtime timezone locale.alias shells hostname "
    "os-release lsb-release debian_version redhat-release system-release fedora-release arch-release "
    # Certificates, and the tables of the network.
    "ssl/certs ssl/cert.pem ssl/openssl.cnf ca-certificates/extracted crypto-policies "
    "pki/tls/certs pki/tls/cert.pem pki/tls/openssl.cnf pki/ca-trust/extracted pki/java/cacerts "
    "services protocols mime.types "
    # Text, fonts and manuals.
    "inputrc manpath.config man_db.conf groff papersize fonts texmf/web2c ImageMagick-* "
    # Languages and their tools.
    "java java-* java[0-9]* maven/m2.conf maven/logging m2.conf python3*/sitecustomize.py chromium.d "
    "R/Renviron R/Makeconf R/ldpaths R/repositories php/*/mods-available php/*/cli/conf.d ocamlfind.conf"
)
_SECRET_WORDS = ("password", "secret", "credential", "token", "apikey")
_SECRET_ENDINGS = (".key", ".keytab", ".keystore", ".jks", ".p12", ".pfx")
_FRESH_S = 5

_found: tuple[float, int, list[str], dict[str, str]] = (0.0, 0, [], {})


def system_files() -> tuple[list[str], dict[str, str]]:
    """The files and folders to show whole, and the symlinks of a folder that can be shown only in part.

    The search takes a few milliseconds, so runs that start close together share one.
    """
    global _found
    now, changed_ns = time.monotonic(), os.stat("/etc").st_mtime_ns if os.path.isdir("/etc") else 0
    if now > _found[0] or changed_ns != _found[1]:
        paths = [path for path in (*_FOLDERS, *HARDWARE) if os.path.exists(path)]
        links: dict[str, str] = {}
        for pattern in _IN_ETC.split():
            for path in _expand(pattern):
                paths += _public_parts(path, links)
        _found = now + _FRESH_S, changed_ns, paths, links
    return _found[2], _found[3]


def _expand(pattern: str) -> list[str]:
    paths = ["/etc"]
    for part in pattern.split("/"):
        if "*" in part:
            start = part.partition("*")[0].partition("[")[0]  # A cheap test first, which few names pass.
            entries = [entry for path in paths for entry in entries_of(path) if entry.name.startswith(start)]
            paths = [entry.path for entry in entries if matches(part, entry.name)]
        else:
            paths = [f"{path}/{part}" for path in paths]
    return paths


def _public_parts(path: str, links: dict[str, str]) -> list[str]:
    """The path itself if all in it is public, and otherwise the parts that are.

    The mode decides, and not whether we can open the file, since root's agent can read whatever root owns.
    """
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return []
    name = path.rpartition("/")[2].lower()
    if not mode & stat.S_IROTH or name.endswith(_SECRET_ENDINGS) or any(map(name.__contains__, _SECRET_WORDS)):
        return []
    if not stat.S_ISDIR(mode):
        return [path] if stat.S_ISREG(mode) else []
    if not mode & stat.S_IXOTH:
        return []
    entries = entries_of(path)
    children = [entry.path for entry in entries if not entry.is_symlink()]
    parts = [part for child in children for part in _public_parts(child, links)]
    if parts == children:
        return [path]
    # A symlink gives nothing away: it leads only to what is in view for another reason.
    links |= {entry.path: os.readlink(entry.path) for entry in entries if entry.is_symlink()}
    return parts
