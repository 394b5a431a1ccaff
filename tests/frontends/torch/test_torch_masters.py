"""Ops read a master as a 16-bit value. The oracle is a model whose weights really are stored in 16 bits."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp

HALF, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
O2 = amp.Policy(level="O2")
IDS = torch.tensor([2, 0, 2])
READS = {
    "add": lambda w, h: h + w,
    "add to fp32": lambda w, h: h.float() + w,
    "slice": lambda w, h: h[:2] * w[:2],
    "transpose": lambda w, h: h.T + w.T,
    "product": lambda w, h: h @ w.T,
    "expand": lambda w, h: torch.cat([w[:1].expand(2, -1), h]),
    "repeat": lambda w, h: torch.cat([w.repeat(2, 1), h]),
    "contiguous": lambda w, h: w.T.contiguous() + h.T,
    "reshape": lambda w, h: w.T.reshape(-1) + h.flatten(),
    "index": lambda w, h: w[IDS],
    "embedding": lambda w, h: F.embedding(IDS, w),
    "gather": lambda w, h: w.gather(0, IDS[:, None]),
    "alone": lambda w, h: w.exp(),
    "widened by the model": lambda w, h: (w.float() * 0 + h).exp(),
    "checkpoint": lambda w, h: checkpoint(lambda h: h + w[:], h, use_reentrant=False),
}


class Reader(nn.Module):
    def __init__(self, read):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.read = nn.Embedding(3, 4), read

    def forward(self, h):
        return self.read(self.table.weight, h)


def in_a_block(model, h):
    with amp.auto_cast(policy=O2):
        return model(h)


def compiled(model, h):
    torch.compiler.reset()
    return torch.compile(amp.apply(model, O2), backend="aot_eager", fullgraph=True)(h)


def exported(model, h, strict=False):
    return torch.export.export(amp.apply(model, O2), (h,), strict=strict).module()(h)


def observed(model, h):
    with amp.observe(lambda _: None):
        return in_a_block(model, h)


WAYS = {
    "eager": in_a_block,
    "copied": lambda model, h: in_a_block(copy.deepcopy(model), h),
    "observed": observed,
    "compiled": compiled,
    "exported": exported,
    "strict": lambda model, h: exported(model, h, strict=True),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", READS)
def test_an_op_gives_what_it_gives_for_a_16_bit_weight(name, way):
    if (name, way) == ("checkpoint", "strict"):
        pytest.skip("PyTorch exports no checkpoint strictly")
    h = torch.randn(3, 4).half()
    expected = in_a_block(Reader(READS[name]).half(), h)
    found = WAYS[way](amp.decorate(Reader(READS[name]), level="O2"), h)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("way", WAYS)
def test_inference_reads_a_master_as_training_does(way):
    h, model = torch.randn(3, 4).half(), amp.decorate(Reader(READS["repeat"]), level="O2")
    expected = in_a_block(model, h)
    with torch.no_grad():
        torch.testing.assert_close(WAYS[way](model, h), expected, rtol=0, atol=0)


def test_a_reentrant_checkpoint_reads_a_master_alike_in_both_runs():
    def read(w, h):
        return checkpoint(lambda h: h + w[IDS], h, use_reentrant=True)

    h, model = torch.randn(3, 4).half().requires_grad_(), amp.decorate(Reader(read), level="O2")
    torch.testing.assert_close(in_a_block(model, h), h + model.table.weight.half()[IDS], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("way", "no_grad"),
    [
        *itertools.product(["eager", "observed"], [torch.no_grad, torch.inference_mode]),
        ("compiled", torch.no_grad),
    ],
)
def test_an_update_in_a_forward_pass_keeps_every_bit(way, no_grad):
    def decay(w, h):
        with no_grad():
            w.copy_(w * 0.999)
        return h + w

    model = amp.decorate(Reader(decay), level="O2")
    expected = model.table.weight * 0.999
    assert WAYS[way](nn.Sequential(model), torch.ones(3, 4).half()).dtype == HALF
    assert torch.equal(model.table.weight, expected)


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
def test_decorated_layers_that_are_alike_share_one_graph(grad_mode):
    torch.compiler.reset()
    graphs = []
    model = amp.decorate(nn.ModuleList(Reader(READS["add"]) for _ in range(3)), level="O2")

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    def run(layer, h):
        return layer(h)

    with grad_mode(), amp.auto_cast(policy=O2):
        assert [run(layer, torch.ones(3, 4).half()).dtype for layer in model] == [HALF] * 3
    assert len(graphs) == 1


def test_a_graph_is_not_shared_by_a_decorated_and_a_plain_model():
    torch.compiler.reset()
    h, model = torch.ones(3, 4).half(), Reader(READS["transpose"])
    run = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert in_a_block(run, h).dtype == FP32
    amp.decorate(model, level="O2")
    assert in_a_block(run, h).dtype == HALF


def test_copies_and_a_custom_black_entry_keep_every_bit():
    model = amp.decorate(Reader(READS["product"]), level="O2")
    weight, h = model.table.weight, torch.randn(3, 4)
    with amp.auto_cast(level="O2", custom_black_list={"*@table"}):
        product = model(h)
    with amp.auto_cast(policy=O2):
        copies = [weight.clone(), weight.detach() * 1, weight.data * 1, weight.float() * 1]
    assert torch.equal(product, h @ weight.T) and all(torch.equal(each, weight) for each in copies)


PICKS = {
    "embedding": lambda h, ids: F.embedding(ids, h),
    "embedding_bag": lambda h, ids: F.embedding_bag(ids[:, None], h),
    "index": lambda h, ids: h[ids],
    "list": lambda h, ids: h[ids.tolist(), :],
    "index_select": lambda h, ids: h.index_select(0, ids),
    "gather": lambda h, ids: h.gather(0, ids[:, None]),
    "take": lambda h, ids: h.take(ids),
    "repeat_interleave": lambda h, ids: h.repeat_interleave(torch.tensor([len(ids), 0]), 0),
}


@pytest.mark.parametrize("name", PICKS)
@pytest.mark.parametrize("dtype", [HALF, BF16])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_the_gradients_of_a_repeated_row_are_summed_in_fp32(name, dtype, level):
    activation = torch.ones(2, 1, dtype=dtype, requires_grad=True)
    master = amp.decorate(nn.Embedding(2, 1), level="O2").weight
    for rows in (activation, master):
        with amp.auto_cast(level=level, dtype=dtype):
            PICKS[name](rows, torch.zeros(3000).long()).float().sum().backward()
        assert rows.grad[0] == torch.tensor(3000.0).to(rows.dtype)


def chunked_loss(x, h):
    if not hasattr(F, "linear_cross_entropy"):
        pytest.skip("this PyTorch has no linear_cross_entropy")
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=2)
    return F.linear_cross_entropy(x, h, IDS, linear_bias=h[:, 0], options=options)


BACKEND_KERNELS = {
    "chunked loss": chunked_loss,
    "layer norm": lambda x, h: torch.native_layer_norm(x, (4,), h[0], h[1], 1e-5)[0],
    "group norm": lambda x, h: torch.native_group_norm(x, h[0], h[1], 3, 4, 1, 1, 1e-5)[0],
    "batch norm": lambda x, h: torch.native_batch_norm(x, h[0], h[1], None, None, True, 0.1, 1e-5)[0],
    "softmax backward": lambda x, h: torch._softmax_backward_data(x, h, 1, h.dtype),
    "antialiasing": lambda x, h: torch.ops.aten._upsample_bilinear2d_aa(h[None, None], (2, 2), False),
}


@pytest.mark.parametrize("name", BACKEND_KERNELS)
@pytest.mark.parametrize("dtype", [HALF, BF16])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_backend_kernels_take_16_bit_weights_in_a_preview(name, dtype, level):
    x, h = torch.randn(3, 4), torch.randn(3, 4).to(dtype).requires_grad_()
    with amp.auto_cast(device="gpu", dtype=dtype, level=level):
        found = BACKEND_KERNELS[name](x, h)
    found.sum().backward()
    torch.testing.assert_close(found, BACKEND_KERNELS[name](x, h.float()))
