"""Making a trainer's model ready for a policy."""

from __future__ import annotations

import torch
from torch import nn

from amp.casting import decorate
from amp.frontends.torch.tensors import LOW
from amp.frontends.torch.training import masters, optimizers, shards
from amp.policy import Policy
from amp.support.dtypes import FLOAT16
from amp.support.messages import warn_once


def needs_loss_scale(policy: Policy) -> bool:
    return policy.dtype == FLOAT16 and policy.level != "O0"


def prepare_weights(model: nn.Module, policy: Policy) -> None:
    """At O2 the weights become 16-bit, unless they are shards, which are masters themselves. At any level,
    a 16-bit weight that is trained gets a master: transformers loads many models in 16 bits."""
    is_sharded = any(map(shards.is_sharded, model.parameters()))
    is_decorated = any(map(masters.updates_of, model.parameters()))  # by the user, or in an earlier run
    if policy.level == "O2" and not is_sharded and not is_decorated:
        # A checkpoint holds the masters, and a model that came in 16 bits is saved in 16 bits.
        came_narrow = any(each.dtype in LOW for each in model.parameters())
        decorate(model, level="O2", dtype=policy.dtype, save_dtype=None if came_narrow else "float32")
    for parameter in model.parameters():
        if parameter.dtype in LOW and masters.updates_of(parameter) is None:
            optimizers.install()
            masters.set_updates(parameter, "master")
    trains_fp16 = any(each.dtype is torch.float16 and each.requires_grad for each in model.parameters())
    if trains_fp16 and not needs_loss_scale(policy):
        warn_once(
            "the model has fp16 weights, and this policy scales no loss, so their small gradients will be "
            "flushed to zero. Load the model in float32 or bfloat16, or use a policy in float16"
        )
