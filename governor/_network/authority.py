"""The certificate authority under which the proxy speaks for a secret's hosts. Its key exists only in memory."""

from __future__ import annotations

import datetime
import functools

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from governor._policy.hosts import address_of

Authority = tuple[bytes, bytes]  # Its certificate and its key, in PEM.

_LIFETIME = datetime.timedelta(days=3650)
_CLOCK_SLACK = datetime.timedelta(days=1)


@functools.cache
def own_authority() -> Authority:
    """One serves all of this process's sandboxes."""
    key, name = ec.generate_private_key(ec.SECP256R1()), _name("Governor's proxy")
    signs = x509.KeyUsage(True, False, False, False, False, True, True, False, False)  # Data, certificates and CRLs.
    draft = _draft(name, name, key).add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
    return _as_pem(draft.add_extension(signs, critical=True).sign(key, hashes.SHA256()), key)


def issue(authority: Authority, host: str) -> bytes:
    """A server's certificate for this host, followed by its key."""
    issuer, signer = (
        x509.load_pem_x509_certificate(authority[0]),
        serialization.load_pem_private_key(authority[1], None),
    )
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    key, address = ec.generate_private_key(ec.SECP256R1()), address_of(host)
    draft = _draft(_name(host[:64]), issuer.subject, key)
    for extension in (
        x509.SubjectAlternativeName([x509.IPAddress(address) if address else x509.DNSName(host)]),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ):
        draft = draft.add_extension(extension, critical=False)
    return b"".join(_as_pem(draft.sign(signer, hashes.SHA256()), key))


def _draft(subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    draft = x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), now - _CLOCK_SLACK, now + _LIFETIME
    )
    return draft.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _as_pem(certificate: x509.Certificate, key: ec.EllipticCurvePrivateKey) -> tuple[bytes, bytes]:
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem), private
