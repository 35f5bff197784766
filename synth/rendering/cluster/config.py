"""Cluster addresses, TLS keys, Dask settings and the version check."""

import base64
import hashlib
import json
import logging
import os
import re
import secrets
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from importlib.metadata import version
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import quote, urlsplit

import dask.config
import psutil
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from distributed.security import Security
from distributed.versions import VersionMismatchWarning
from platformdirs import user_config_path

from synth.blender.interpreter import get_bpy_version
from synth.utils.errors import SynthError
from synth.utils.filesystem import write_atomically

DEFAULT_PORT = 8786
LOOPBACK = "127.0.0.1"
_VIRTUAL_INTERFACES = ("docker", "br-", "virbr", "veth", "vmnet", "vbox", "tun", "utun", "bridge")
KEY_VARIABLE = "SYNTH_CLUSTER_KEY"
_KEY_BYTES = 20
_KEY_LENGTH = 32  # in Base32
_FORMAT_VERSION = 1
_PACKAGE_DIRECTORY = Path(__file__).parents[2]
# Dask always opens an HTTP port without TLS, so bind it to loopback and give it no routes.
HTTP_ADDRESS = f"{LOOPBACK}:0"
NAME_SEPARATOR = "#"  # precedes the random suffix that makes a Dask worker's name unique

_DASK_SETTINGS = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.scheduler.worker-ttl": "60s",
    # Dask's monitoring would take a few percent of a core from Cycles.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.gil.enabled": False,
}


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    scheme: str = ""  # "tcp", "tls", or "" if it was not given

    @staticmethod
    def parse(text: str) -> Address:
        stripped = text.strip()
        try:
            parts = urlsplit(stripped if "://" in stripped else f"//{stripped}")
            if parts.hostname and parts.scheme in ("", "tcp", "tls") and parts.path in ("", "/"):
                parts.hostname.encode("idna")
                return Address(parts.hostname, parts.port or DEFAULT_PORT, parts.scheme)
        except ValueError:
            pass
        raise SynthError(
            f"'{text}' is not a cluster address; expected the scheduler's host and port, such as "
            f"192.168.1.20:{DEFAULT_PORT} or tcp://node1:{DEFAULT_PORT}."
        )

    def to_url(self, scheme: str) -> str:
        return f"{scheme}://{self}"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def list_local_addresses() -> list[str]:
    """Return this host's IPv4 addresses, with the most likely to be reachable first."""
    active_interfaces = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    ranked = sorted(
        (
            ip_address(address.address).is_loopback,
            name.lower().startswith(_VIRTUAL_INTERFACES),
            ip_address(address.address).is_link_local,
            address.address,
        )
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if name in active_interfaces and address.family == socket.AF_INET
    )
    return list(dict.fromkeys(host for *_, host in ranked))


@contextmanager
def silence_dask() -> Iterator[None]:
    """Suppress Dask's long logs of lost connections and version mismatches, which synth reports."""
    levels = {logger: logger.level for logger in map(logging.getLogger, ("distributed", "tornado"))}
    for logger in levels:
        logger.setLevel(logging.CRITICAL + 1)
    try:
        with warnings.catch_warnings(action="ignore", category=VersionMismatchWarning):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


@contextmanager
def configure_dask() -> Iterator[None]:
    """Apply synth's Dask settings, and silence Dask's logs."""
    with dask.config.set(_DASK_SETTINGS), silence_dask():
        yield


def _compute_source_digest() -> str:
    """Hash the package's source, since installs from different commits share a version number."""
    digest = hashlib.sha256()
    for name in sorted(
        path.relative_to(_PACKAGE_DIRECTORY).as_posix() for path in _PACKAGE_DIRECTORY.rglob("*.py")
    ):
        digest.update(
            name.encode() + (_PACKAGE_DIRECTORY / name).read_bytes().replace(b"\r\n", b"\n")
        )
    return digest.hexdigest()[:8]


_DIGEST_WHEN_LOADED = _compute_source_digest()


def describe_installed_version() -> str:
    """Return text such as "synth 0.1.0 (3fa9c01d) with Blender 5.3"."""
    blender = ".".join(get_bpy_version().split(".")[:2])
    return f"synth {version('synth')} ({_DIGEST_WHEN_LOADED}) with Blender {blender}"


def describe_running_version() -> str:
    """Return `describe_installed_version()`, marked if the source has changed since import.

    A worker that was upgraded while running would start Blender with mismatched code.
    """
    if _compute_source_digest() != _DIGEST_WHEN_LOADED:
        return f"{describe_installed_version()}, whose files have changed since it started"
    return describe_installed_version()


def generate_key() -> str:
    return base64.b32encode(secrets.token_bytes(_KEY_BYTES)).decode().lower()


def parse_key(text: str) -> str:
    key = re.sub(r"[\s-]", "", text).lower()
    if not re.fullmatch(f"[a-z2-7]{{{_KEY_LENGTH}}}", key):
        raise SynthError(
            f"The cluster key is invalid; expected {_KEY_LENGTH} characters: a to z and 2 to 7. "
            "Copy the whole command that `synth cluster start` printed."
        )
    return key


def create_mutual_tls(key: str) -> Security:
    """Derive from `key` the one certificate that both ends present and trust."""
    private_key = Ed25519PrivateKey.from_private_bytes(hashlib.sha256(key.encode()).digest())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "synth cluster")])
    # The dates are fixed, so that every host builds an identical certificate.
    builder = x509.CertificateBuilder(
        name, name, private_key.public_key(), 1, datetime(1970, 1, 2), datetime(9999, 1, 1)
    )
    certificate = builder.sign(private_key, None).public_bytes(Encoding.PEM).decode()
    private_key_pem = private_key.private_bytes(
        Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()
    ).decode()
    role_options = {
        f"tls_{role}_{part}": pem
        for role in ("client", "scheduler", "worker")
        for part, pem in (("cert", certificate), ("key", private_key_pem))
    }
    return Security(require_encryption=True, tls_ca_file=certificate, **role_options)


def _get_key_path(name: object) -> Path:
    root = Path(os.environ.get("SYNTH_CONFIG") or user_config_path("synth"))
    return root / "cluster-keys" / f"{quote(str(name), safe='')}.json"


def save_key(name: object, key: str) -> None:
    path = _get_key_path(name)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.chmod(0o700)  # a restored backup may have other permissions
    content = json.dumps({"format_version": _FORMAT_VERSION, "key": key})
    write_atomically(path, content.encode(), durable=True)


def load_key(name: object) -> str | None:
    """Return the key saved under `name`, or None if it is missing or invalid."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        return parse_key(json.loads(_get_key_path(name).read_bytes())["key"])
    return None


def find_key(address: Address) -> str | None:
    """Return the key in `KEY_VARIABLE`, else the one last used with `address`, else None."""
    if key_text := os.environ.get(KEY_VARIABLE):
        return parse_key(key_text)
    if key := load_key(address):
        return key
    with suppress(OSError):
        return load_key(Address(socket.gethostbyname(address.host), address.port))
    return None
