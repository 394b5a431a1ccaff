"""Other people's models: gradients as near to fp32's as under `torch.autocast`, and every FLOP counted."""

import math

import pytest
import torch
from architectures import ARCHITECTURES, build
from gradient_errors import Passes, seed_everything
from helpers import on_new_thread
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import amp
from amp.primitives.attention import Attention

pytestmark = pytest.mark.slow
each_setting = pytest.mark.parametrize(
    "settings", [{"device": "gpu", "dtype": "float16"}, {"dtype": "bfloat16"}], ids=["gpu", "cpu"]
)
# Untrained, it is chaotic in fp32 too. `test_torch_mobilenet.py` shows that, and checks its gradients.
CHAOTIC = "MobileNetV2ForImageClassification"


def passes_of(name):
    model, _ = build(name)
    return Passes(model, lambda batch: model(**batch).loss, ARCHITECTURES[name][1])


@each_setting
@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != CHAOTIC])
def test_the_loss_and_every_gradient_are_as_near_to_fp32_as_under_autocast(name, settings):
    assert not passes_of(name).too_far_from_fp32(**settings)


@each_setting
@pytest.mark.usefixtures("amp_kernels")
def test_a_gradient_that_is_a_tenth_too_large_is_caught_though_the_loss_is_right(settings, monkeypatch):
    backward = Attention.backward

    def faulty(*arguments):
        query, *others = backward(*arguments)
        return (query * 1.1).astype(query.dtype), *others

    monkeypatch.setattr(Attention, "backward", faulty)
    caught = on_new_thread(passes_of("LlamaForCausalLM").too_far_from_fp32, **settings)
    assert {f"model.layers.{layer}.self_attn.q_proj.weight" for layer in range(2)} <= caught.keys()
    assert "loss" not in caught


def grouped(rows, experts, *_, **__):
    """Return the FLOPs of a grouped product, for PyTorch's counter. Each row meets one expert's matrix."""
    return 2 * rows[0] * math.prod(experts[1:])


def counted_by_pytorch(loss_of):
    seed_everything(1)
    counter = FlopCounterMode(display=False, custom_mapping={torch.ops.aten._grouped_mm: grouped})
    with sdpa_kernel(SDPBackend.MATH), counter:  # which has no formula for the CPU's fused attention either
        loss_of()
    return counter.get_total_flops()


def train_a_step(model, loss_of, **settings):
    """Return the loss, and the matrix FLOPs of the forward pass."""
    optimizer, scaler, events = torch.optim.SGD(model.parameters(), 1e-3), amp.GradScaler(init_scale=1.0), []
    before = [each.clone() for each in model.parameters()]
    seed_everything(1)
    with amp.auto_cast(**settings), amp.observe(events.append):
        loss = loss_of()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    assert not scaler.skipped and not all(map(torch.equal, before, model.parameters()))
    assert sum(each.flops for each in events if each.flops and each.decision.dtype.itemsize == 2) > 0
    return loss.item(), sum(each.flops + each.unseen_flops for each in events)


@each_setting
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_trains_a_step_and_its_flops_are_counted(name, settings):
    model, batch = build(name)
    flops = counted_by_pytorch(lambda: model(**batch).loss)
    loss, counted = train_a_step(model, lambda: model(**batch).loss, **settings)
    assert math.isfinite(loss) and counted == pytest.approx(flops, rel=0.01)


@each_setting
def test_faster_rcnn(settings):
    vision = pytest.importorskip("torchvision")
    model = vision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None, num_classes=3, min_size=96, max_size=96, box_batch_size_per_image=16
    )
    images = list(torch.rand(2, 3, 96, 96))
    targets = [{"boxes": torch.tensor([[10.0, 10.0, 60.0, 70.0]]), "labels": torch.tensor([1])}] * 2
    loss, flops = train_a_step(model, lambda: sum(model(images, targets).values()), **settings)
    assert math.isfinite(loss) and flops
    with amp.auto_cast(**settings), torch.no_grad():
        assert model.eval()(images)[0]["boxes"].isfinite().all()


def test_torchvisions_ops_take_mixed_dtypes():
    ops = pytest.importorskip("torchvision").ops
    features, corners = (
        torch.randn(1, 2, 8, 8).half(),
        torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [5, 5, 7, 7]]),
    )
    with amp.auto_cast(device="gpu"):
        pooled = ops.roi_align(features, [corners], 2)
        assert ops.nms(corners, torch.tensor([0.9, 0.8, 0.7]).half(), 0.5).tolist() == [0, 2]
    assert torch.equal(pooled, ops.roi_align(features.float(), [corners], 2).half())
