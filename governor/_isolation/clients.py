"""The files of certificates that Governor makes for a sandbox's clients, and the variables that name them."""

from __future__ import annotations

import os

from governor._protocol.specs import BoxSpec

_JAVA = b"JAVA_TOOL_OPTIONS"


def client_files(spec: BoxSpec, folder: str, env: dict[bytes, bytes]) -> dict[str, bytes]:
    """The files to make in `folder`, by their paths. It sets their variables in `env`."""
    paths: dict[bytes, str] = {}
    for name, bundle in (spec.certificates or {}).items():
        env[name] = os.fsencode(paths.setdefault(bundle, f"{folder}/certificates-{len(paths)}.pem"))
    files = {path: bundle for bundle, path in paths.items()}
    if spec.secrets and spec.certificates:
        files[f"{folder}/wgetrc"] = b"ca_certificate = %s\n" % env[b"SSL_CERT_FILE"]
        env[b"SYSTEM_WGETRC"] = os.fsencode(f"{folder}/wgetrc")
        files[f"{folder}/cacerts"] = _java_keystore(spec.certificates[b"SSL_CERT_FILE"])
        add_java_properties(env, {"javax.net.ssl.trustStore": f"{folder}/cacerts"})
    return files


def add_java_properties(env: dict[bytes, bytes], properties: dict[str, str]) -> None:
    """They come first, so the caller's own win."""
    options = " ".join(f'-D{name}="{value}"' for name, value in properties.items())
    env[_JAVA] = b" ".join((os.fsencode(options), env.get(_JAVA, b""))).strip()


def _java_keystore(bundle: bytes) -> bytes:
    """In the JKS format, which every Java reads. Its checksum takes the password that Java's own store has."""
    import binascii
    import hashlib
    import struct

    def text(value: bytes) -> bytes:
        return struct.pack(">H", len(value)) + value

    certificates = [binascii.a2b_base64(part) for part in bundle.split(b"-----")[2::4]]
    store = struct.pack(">III", 0xFEEDFEED, 2, len(certificates)) + b"".join(
        struct.pack(">I", 2) + text(b"%d" % number) + bytes(8) + text(b"X.509") + struct.pack(">I", len(der)) + der
        for number, der in enumerate(certificates)
    )
    return store + hashlib.sha1("changeit".encode("utf-16-be") + b"Mighty Aphrodite" + store).digest()
