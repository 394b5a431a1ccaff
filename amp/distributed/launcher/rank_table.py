"""Ascend's HCCL rank table: which device of which server is which rank."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any, NamedTuple

from amp.policy.documents import naming_file
from amp.support.files import MEGABYTE, PathLike, read_text


class Server(NamedTuple):
    name: str
    device_ids: list[int]
    ranks: list[int]


def repeated(values: list[Any]) -> Any:
    """Return the first value that occurs twice, or None."""
    return next((value for value, count in Counter(values).items() if count > 1), None)


def _entries(table: Any, key: str, where: str) -> list[Any]:
    if not isinstance(table, dict) or not isinstance(table.get(key), list) or not table[key]:
        raise ValueError(f'{where} needs a "{key}" list with at least one entry')
    return list(table[key])


def _number(table: Any, key: str, where: str) -> int:
    if not isinstance(table, dict) or key not in table:
        raise ValueError(f'{where} has no "{key}"')
    if not (text := str(table[key]).strip().removesuffix(".0")).isdecimal():
        raise ValueError(f'"{key}" of {where} must be a whole number from 0, not {table[key]!r:.40}')
    return int(text)


def _server(table: Any, where: str) -> Server:
    devices = sorted(
        (_number(each, "rank_id", f"{where}.device[{i}]"), _number(each, "device_id", f"{where}.device[{i}]"))
        for i, each in enumerate(_entries(table, "device", where))
    )
    ids = [device for _, device in devices]
    if (twice := repeated(ids)) is not None:
        raise ValueError(f"{where} lists device_id {twice} twice; give each rank a device of its own")
    return Server(str(table.get("server_id", where)), ids, [rank for rank, _ in devices])


def _servers(document: Any) -> list[Server]:
    listed = _entries(document, "server_list", "the file")
    if str(status := document.get("status", "completed")).strip().lower() != "completed":
        raise ValueError(f'its status is {status!r:.40}; wait until it is "completed"')
    if "server_count" in document and (count := _number(document, "server_count", "the file")) != len(listed):
        raise ValueError(f"server_count is {count}, but server_list has {len(listed)}")
    servers = [_server(each, f"server_list[{i}]") for i, each in enumerate(listed)]
    ranks = [rank for server in servers for rank in server.ranks]
    if (twice := repeated(ranks)) is not None:
        raise ValueError(f"rank_id {twice} appears twice; number the devices from 0 to {len(ranks) - 1}")
    if missing := set(range(len(ranks))) - set(ranks):
        raise ValueError(f"rank_id {min(missing)} is missing; number the devices from 0 to {len(ranks) - 1}")
    return servers


def read(path: PathLike) -> list[Server]:
    text = read_text(path, "rank table", 16 * MEGABYTE)
    with naming_file("rank table", path):
        try:
            return _servers(json.loads(text))
        except json.JSONDecodeError as error:
            raise ValueError(f"not valid JSON: {error}") from None
