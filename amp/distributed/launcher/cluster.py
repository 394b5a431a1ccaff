"""How the launchers of several nodes find each other, and hear of each other's failures."""

from __future__ import annotations

import contextlib
import json
import socket
import time
from typing import Any

from amp.distributed import store
from amp.distributed.environment import Address
from amp.distributed.launcher.layout import NodePlan


class Cluster:
    """A launcher's connection to the other nodes. Node 0 serves the store, which the workers use too."""

    def __init__(self, node: NodePlan, master: Address) -> None:
        self._node = node
        if node.index == 0:
            self._store, self.master = store.host(master, node.timeout)
        else:
            self._store = store.connect(master, node.timeout)
            self.master = master
        if self._store.add(f"launch/claimed/{node.index}", 1) > 1:
            raise ValueError(f"another launcher has joined as node {node.index}; give each its own --rank")
        local = node.index == 0 or store.is_loopback(master.host)
        description = node.describe(master.host if local else socket.gethostname())
        description["master"] = store.resolve(master.host)
        if node.index == 0:
            description["paddle_port"] = store.free_port(self.master.host)
        self._store.set(f"launch/node/{node.index}", json.dumps(description))

    def nodes(self) -> list[dict[str, Any]]:
        """Wait until every node has joined, and return their descriptions."""
        keys = [f"launch/node/{index}" for index in range(self._node.count)]
        deadline = time.monotonic() + self._node.timeout
        found: dict[int, dict[str, Any]] = {}
        while True:  # polled: the store's own wait does not notice Ctrl-C
            if failure := self.failure():
                raise ConnectionError(failure)
            for index, key in enumerate(keys):
                if index not in found and self._store.check([key]):
                    found[index] = json.loads(self._store.get(key))
                    if (theirs := found[index]["nnodes"]) != len(keys):
                        raise ValueError(f"node {index} has --nnodes {theirs}, and this one {len(keys)}")
            if not (absent := [index for index in range(len(keys)) if index not in found]):
                return [found[index] for index in range(len(keys))]
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"node {absent[0]} did not join within {self._node.timeout:g} s; start it with the "
                    f"same --master and --nnodes, and --rank {absent[0]}"
                )
            time.sleep(0.05)

    def failure(self) -> str | None:
        """Return what the first node to fail reported, or None."""
        try:
            return (
                self._store.get("launch/failure").decode() if self._store.check(["launch/failure"]) else None
            )
        except RuntimeError:
            return "node 0 has gone; its output has the cause"

    def leave(self, failure: str | None) -> None:
        """Report this node's end.

        Node 0 keeps its store up until the others finish or can read the failure."""
        with contextlib.suppress(RuntimeError):
            if failure is not None:
                self._store.compare_set("launch/failure", "", f"on node {self._node.index}, {failure}")
            self._store.add("launch/left", 1)
            deadline = time.monotonic() + 2
            while self._node.index == 0 and self._store.add("launch/left", 0) < self._node.count:
                if failure is not None and time.monotonic() > deadline:
                    break
                failure = failure or self.failure()
                time.sleep(0.05)
