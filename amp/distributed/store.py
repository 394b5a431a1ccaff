"""PyTorch's key-value store, where launchers and ranks meet, and the addresses that they listen on.

The store has no authentication."""

from __future__ import annotations

import ipaddress
import socket
import sys
from datetime import timedelta
from typing import Any

import psutil

from amp.distributed.environment import Address
from amp.support.extras import require

LOOPBACK = Address("127.0.0.1", 0)
_LOOPBACK_INTERFACES = {"linux": "lo", "darwin": "lo0"}


def torch_distributed() -> Any:
    return require("torch.distributed", "distributed", "every backend but mpi")


def is_loopback(host: str) -> bool:
    """Return whether the host means this machine wherever it is written. Names are not looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def resolve(host: str) -> str:
    """Return the IPv4 address that the host has on this machine, or the host itself if it has none."""
    try:
        return socket.gethostbyname(host)
    except OSError:
        return host


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _interface_towards(address: Address) -> str | None:
    try:
        with socket.socket(_family(address.host), socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # this only picks a route, and sends nothing
            own = probe.getsockname()[0]
    except OSError:
        return None
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, held in interfaces if any(each.address == own for each in held)), None)


def interface_variables(*masters: Address) -> dict[str, str]:
    """Return the variables that make Gloo listen where all ranks can reach it, and on loopback if they can.

    `masters` holds the master's address as each rank or node resolves it. By itself Gloo listens at the
    address of the host's name, which on Debian and Ubuntu is often 127.0.1.1."""
    remote = next((each for each in masters if not is_loopback(each.host)), None)
    if remote is None:
        interface = _LOOPBACK_INTERFACES.get(sys.platform)
    else:
        name = socket.gethostname()
        own = resolve(name)
        interface = _interface_towards(remote) if own == name or is_loopback(own) else None
    return {"GLOO_SOCKET_IFNAME": interface} if interface else {}


def _options(timeout: float) -> dict[str, Any]:
    return {"timeout": timedelta(seconds=timeout), "use_libuv": sys.platform != "win32"}  # not built there


def host(address: Address, timeout: float) -> tuple[Any, Address]:
    """Serve a store on this address alone. Left to bind its own socket, it listens on every interface."""
    distributed = torch_distributed()
    # If the name is loopback here, nothing says which of our addresses it is on the other nodes.
    everywhere = not is_loopback(address.host) and is_loopback(resolve(address.host))
    try:
        listener = socket.create_server(
            ("", address.port) if everywhere else address, family=_family(address.host)
        )
    except OSError as error:
        raise OSError(
            f"cannot listen on {address}: {error.strerror}. The master must be an address of node 0, "
            "with a free port"
        ) from None
    bound = address._replace(port=listener.getsockname()[1])
    store = distributed.TCPStore(
        *bound,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        **_options(timeout),
    )
    return store, bound


def free_port(host: str) -> int:
    """Return a port of this address on which nothing listens now."""
    with socket.socket(_family(host)) as probe:
        probe.bind((host, 0))
        return int(probe.getsockname()[1])


def connect(address: Address, timeout: float) -> Any:
    distributed = torch_distributed()
    try:
        return distributed.TCPStore(*address, is_master=False, **_options(timeout))
    except distributed.DistError:
        raise TimeoutError(
            f"nothing answered at {address} within {timeout:g} s; start node 0, and check the address"
        ) from None
