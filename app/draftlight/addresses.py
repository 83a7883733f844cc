"""These tell a bare address from a name, and this machine from others."""

import contextlib
import ipaddress


def parse_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(name)
    return None


def is_loopback(name: str) -> bool:
    address = parse_address(name)
    return address.is_loopback if address else name.lower() == "localhost"
