"""How ranks that a launcher started find each other, and on which addresses they listen."""

import errno
import ipaddress
import os
import socket
from collections.abc import Sequence


def master() -> tuple[str, int]:
    """Rank 0's machine, as the launcher names it, and the port of its store."""
    host, port = os.environ.get("MASTER_ADDR"), os.environ.setdefault("MASTER_PORT", "29500")
    if not host:
        raise ValueError("MASTER_ADDR is not set; expected the name of rank 0's machine")
    if not (port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"MASTER_PORT is {port!r}; expected 1 to 65535")
    return host, int(port)


def address_of(host: str) -> str:
    """IPv4 if it has both kinds."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise ValueError(f"MASTER_ADDR is {host!r}, which has no address: {error}") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def store_address(host: str, address: str, *, on_one_machine: bool) -> str | None:
    """Where the store listens, given what `host` resolves to here. None is every interface.

    Debian gives a machine's own name a loopback address, while others know it by a real one."""
    means_loopback = on_one_machine or host in (address, "localhost")
    return None if _is_loopback(address) and not means_loopback else address


def listen(address: str | None, port: int) -> int | None:
    """A listening socket's descriptor. None if the address is no interface's, as behind NAT."""
    if address is None:
        return None
    try:
        return socket.create_server((address, port), family=_family_of(address)).detach()
    except OSError as error:
        if error.errno == errno.EADDRNOTAVAIL:
            return None
        raise OSError(f"rank 0 can't listen on MASTER_ADDR and MASTER_PORT: {error}") from None


def route_target(own: str, everyone: Sequence[str]) -> str:
    """Of the addresses by which the ranks know rank 0's machine, one that all of them can reach."""
    return next((each for each in (own, *everyone) if not _is_loopback(each)), own)


def own_address_toward(target: str) -> str:
    """Gloo would take the address of this machine's name, which may be loopback."""
    with socket.socket(_family_of(target), socket.SOCK_DGRAM) as probe:
        probe.connect((target, 9))  # It only picks a route, and sends nothing.
        return str(probe.getsockname()[0])
