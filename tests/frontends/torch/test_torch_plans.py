"""A remembered plan must serve only the calls that it is right for."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

import amp


def test_each_scalar_gets_its_own_treatment():
    h, mask = torch.tensor([-60000.0, 1.0]).half(), torch.tensor([True, False])
    with amp.auto_cast():
        sums = [(h + each)[0].item() for each in (32.0, 70000.0, 80000.0)]
        fills = [h.masked_fill(mask, each)[0].item() for each in (-0.5, -1e9, 1e9, -torch.inf)]
    assert sums == [-59968, 10000, 20000]
    assert fills == [-0.5, -65504, 65504, -torch.inf]


def test_lists_are_told_apart_and_left_unchanged():
    h, x = torch.ones(2).half(), torch.ones(2)
    mixed = [h, x]
    with amp.auto_cast(custom_white_list={"stack"}):
        assert [torch.cat(each).dtype for each in ([h, h], mixed, [h, h])] == [h.dtype, x.dtype, h.dtype]
        assert [torch.stack(mixed).dtype for _ in range(2)] == [h.dtype] * 2
    assert mixed[1] is x


def test_attention_reads_the_mask_and_scale_of_each_call():
    q = torch.randn(1, 1, 4, 8).half().requires_grad_()
    lower = torch.ones(4, 4, dtype=torch.bool).tril()
    for mask, scale in ((lower, 0.1), (lower.T, 0.1), (lower, 0.2)):
        with amp.auto_cast():
            found = F.scaled_dot_product_attention(q, q, q, attn_mask=mask, scale=scale)
        expected = F.scaled_dot_product_attention(*[q.float()] * 3, attn_mask=mask, scale=scale)
        assert torch.equal(found, expected.half())


def test_a_mask_overwritten_before_backward_gives_no_wrong_gradient():
    q, mask = torch.randn(1, 1, 4, 8, requires_grad=True), torch.ones(4, 4, dtype=torch.bool).tril()
    with amp.auto_cast():
        result = F.scaled_dot_product_attention(q, q, q, attn_mask=mask)
    mask.fill_(True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_named_cpu_profile_does_not_leak_into_the_default_for_cuda():
    cpu, gpu = (amp.Policy(device=each).explain("softmax", "float16").dtype.name for each in ("cpu", "gpu"))
    assert cpu != gpu
    with FakeTensorMode():
        h = torch.ones(2, dtype=torch.float16, device="cuda")
        for device, expected in (("cpu", cpu), (None, gpu)):
            with amp.auto_cast(device=device):
                assert torch.softmax(h, 0).dtype == getattr(torch, expected)


def test_quantile_takes_a_16_bit_activation():
    with amp.auto_cast():
        assert torch.tensor([1.0, 2.0, 4.0]).half().quantile(0.75).item() == 3


def test_a_sparse_product_takes_a_16_bit_activation():
    adjacency = torch.tensor([[0.0, 2.0], [1.0, 1.0]]).to_sparse()
    h = torch.tensor([[1.0], [3.0]]).half().requires_grad_()
    with amp.auto_cast():
        result = torch.sparse.mm(adjacency, h)
    result.sum().backward()
    assert result.tolist() == [[6], [4]]
    assert h.grad.tolist() == [[1], [3]]


def test_integer_tensors_are_not_rounded_as_factors():
    with amp.auto_cast(device="xpu", level="OD", custom_black_list={"tensordot"}):
        result = torch.tensordot(torch.ones(2, 3), torch.ones(3), dims=torch.tensor([[1], [0]]))
    assert result.tolist() == [3, 3]
