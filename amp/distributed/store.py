"""PyTorch's key-value store, where launchers and ranks meet. It has no authentication."""

from __future__ import annotations

import ipaddress
import socket
import sys
from datetime import timedelta
from typing import Any

from amp.distributed.environment import Address
from amp.support.extras import require

LOOPBACK = Address("127.0.0.1", 0)


def torch_distributed() -> Any:
    return require("torch.distributed", "distributed", "every backend but mpi")


def interface_variables(master: Address) -> dict[str, str]:
    """Return the environment variables that keep Gloo's listeners on loopback if the master is there."""
    try:
        local = ipaddress.ip_address(master.host).is_loopback
    except ValueError:
        local = master.host == "localhost"
    return {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"} if local else {}


def host(address: Address, timeout: float) -> tuple[Any, Address]:
    """Serve a store on this address alone. Left to bind its own socket, it listens on every interface."""
    distributed = torch_distributed()
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise OSError(
            f"cannot listen on {address}: {error.strerror}. The master must be an address of node 0, "
            "with a free port"
        ) from None
    bound = address._replace(port=listener.getsockname()[1])
    store = distributed.TCPStore(
        *bound,
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return store, bound


def connect(address: Address, timeout: float) -> Any:
    distributed = torch_distributed()
    try:
        return distributed.TCPStore(*address, is_master=False, timeout=timedelta(seconds=timeout))
    except distributed.DistError:
        raise TimeoutError(
            f"nothing answered at {address} within {timeout:g} s; start node 0, and check the address"
        ) from None
