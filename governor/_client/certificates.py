"""Which certificate authorities a sandbox's clients trust: the caller's, and with secrets also the proxy's."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping

from governor._protocol.specs import Image

_FILE = b"SSL_CERT_FILE"
_FOLDER = b"SSL_CERT_DIR"
# Each names a file of certificates for some client. Those that read none of them use the system's file.
_VARIABLES = (
    *(_FILE, b"REQUESTS_CA_BUNDLE", b"CURL_CA_BUNDLE", b"GIT_SSL_CAINFO", b"PIP_CERT", b"NODE_EXTRA_CA_CERTS"),
    *(b"CARGO_HTTP_CAINFO", b"AWS_CA_BUNDLE", b"DENO_CERT", b"CONDA_SSL_VERIFY", b"HTTPLIB2_CA_CERTS"),
    *(b"NPM_CONFIG_CAFILE", b"npm_config_cafile", b"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"),
)
_SYSTEMS_FOLDER = b"/etc/ssl/certs"
# These are where Debian, Red Hat, SUSE and Alpine keep all that the system trusts.
_SYSTEMS_FILES = (
    b"/etc/ssl/certs/ca-certificates.crt",
    b"/etc/pki/tls/certs/ca-bundle.crt",
    b"/etc/ssl/ca-bundle.pem",
    b"/etc/ssl/cert.pem",
)
_CERTIFICATE = rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----"
_MOST_BYTES = 8 << 20

Bundles = dict[bytes, bytes]  # For each variable, the certificates of the file that it is to name.


def named_in(env: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    return {name: env[name] for name in (*_VARIABLES, _FOLDER) if env.get(name)}


def are_the_systems(paths: Mapping[bytes, bytes]) -> bool:
    """A view of the host's own programs shows those files already."""
    return all((path + b"/").startswith(_SYSTEMS_FOLDER + b"/") for path in paths.values())


def bundles_of(paths: Mapping[bytes, bytes]) -> Bundles:
    found = {name: _certificates_at(path) for name, path in paths.items()}
    bundles = {name: bundle for name, bundle in found.items() if bundle}
    in_folder = bundles.pop(_FOLDER, None)
    if in_folder:  # OpenSSL reads both the file and the folder, but a folder needs an index, so they become one file.
        bundles[_FILE] = _joined(bundles.get(_FILE) or _systems(), in_folder)
    return bundles


def with_authority(bundles: Bundles, certificate: bytes) -> Bundles:
    usual = bundles.get(_FILE) or _systems()
    return {name: _joined(bundles.get(name, usual), certificate) for name in _VARIABLES}


def with_images_own(bundles: Bundles, image: Image, given: Mapping[bytes, bytes]) -> Bundles:
    """Each of our files hides the one that a client in the image would have read, so it gets that one's certificates.

    `given` has the variables that the caller set for the sandbox, whose files may be the image's.
    """
    from governor._images.reading import read_files

    pairs = [os.fsencode(pair).partition(b"=") for pair in image.env]
    named = named_in({name: path for name, _, path in pairs})
    named.update(given)
    paths = [*_SYSTEMS_FILES, *(path for name, path in named.items() if name in bundles or name == _FILE)]
    texts = dict(zip(paths, read_files(image, list(map(os.fsdecode, paths)), _MOST_BYTES), strict=True))
    systems = [texts[path] for path in _SYSTEMS_FILES]
    usual = [texts[named[_FILE]]] if _FILE in named else []
    completed = {}
    for name, bundle in bundles.items():
        images_own = [texts[named[name]]] if name in named else usual
        completed[name] = _joined(bundle, *systems, *images_own)
    return completed


def all_trusted(bundles: Bundles) -> bytes:
    return _joined(bundles.get(_FILE) or _systems(), *dict.fromkeys(bundles.values()))


def _systems() -> bytes:
    import ssl

    paths = ssl.get_default_verify_paths()
    places = (paths.openssl_cafile, paths.openssl_capath, _SYSTEMS_FOLDER)
    return next(filter(None, (_certificates_at(os.fsencode(place)) for place in places)), b"")


def _certificates_at(path: bytes) -> bytes:
    try:
        status = os.stat(path)
        return _read(os.path.abspath(path), status.st_ino, status.st_size, status.st_mtime_ns)
    except OSError:
        return b""


@functools.lru_cache(16)
def _read(path: bytes, *version: int) -> bytes:
    """Only certificates are taken, since such a file may hold a private key too."""
    texts = []
    names = [one.path for one in os.scandir(path)] if os.path.isdir(path) else [path]
    for name in names:
        if os.path.isfile(name) and os.access(name, os.R_OK):
            with open(name, "rb") as file:
                texts.append(file.read(_MOST_BYTES))
    return _joined(b"".join(texts))


@functools.lru_cache(32)
def _joined(*texts: bytes) -> bytes:
    found = re.findall(_CERTIFICATE, b"".join(texts).replace(b"\r", b""))
    return b"".join(certificate + b"\n" for certificate in dict.fromkeys(found))
