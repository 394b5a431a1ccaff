"""Keeping the ranks of a data-parallel job on one policy."""

from __future__ import annotations

import json
import sys
from typing import Any

import numpy as np

from amp.distributed import world
from amp.frontends.protocol import pytorch
from amp.support.dtypes import NDArray


def exchange(news: Any, model: Any) -> list[Any]:
    """Every rank's `news`, which is JSON data, without those that are None. Usually one number travels."""
    if world.is_initialized():
        group = world.get_group()
        count: NDArray = np.array([news is not None], np.int32)
        if group.world_size > 1:
            group.engine.start_sum(count)()
        gathered = world.gather_json(news, group) if count[0] else []
    elif (torch := sys.modules.get("torch.distributed")) and torch.is_available() and torch.is_initialized():
        gathered = _exchange_by_torch(torch, news, model)
    else:
        gathered = [news]
    return [each for each in gathered if each is not None]


def _exchange_by_torch(torch: Any, news: Any, model: Any) -> list[Any]:
    """In tensors on the model's device, which is all that NCCL and HCCL carry."""
    weights = model.parameters() if hasattr(model, "parameters") else ()
    device = getattr(next(iter(weights), None), "device", "cpu")
    text = b"" if news is None else json.dumps(news).encode()
    longest = pytorch().from_numpy(np.array([len(text)], np.int64)).to(device)
    torch.all_reduce(longest, torch.ReduceOp.MAX)
    if not (size := int(longest.item())):
        return []
    own = pytorch().from_numpy(np.frombuffer((text or b"null").ljust(size), np.uint8)).to(device)
    rows = [own.clone() for _ in range(torch.get_world_size())]
    torch.all_gather(rows, own)
    return [json.loads(pytorch().to_numpy(row).tobytes()) for row in rows]
