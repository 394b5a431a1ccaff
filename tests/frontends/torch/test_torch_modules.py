"""Scoped entries, composite modules, checkpoints, the compiler and concurrency."""

import asyncio
import copy
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp
from amp.frontends.events import observe

pytestmark = pytest.mark.filterwarnings(
    "error",
    "ignore:None of the inputs have requires_grad",
    "ignore:.*torch.compile",
    "ignore::DeprecationWarning",
    "ignore:The .grad attribute",
)


def network():
    return nn.Sequential(
        nn.Linear(8, 8), nn.Sequential(nn.GELU(), nn.Dropout(0.2), nn.Linear(8, 8)), nn.Linear(8, 8)
    )


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([each.grad.flatten() for each in model.parameters()])


def installed():
    hooks = nn.modules.module
    return (
        torch._C._len_torch_function_stack(),
        len(hooks._global_forward_hooks) + len(hooks._global_forward_pre_hooks),
        [(torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in ("cpu", "cuda")],
        [each for each in vars(torch.utils.checkpoint).values() if callable(each)],
    )


@pytest.fixture(autouse=True)
def nothing_stays_installed():
    amp.check_finite(torch.ones(1))
    before = installed()
    yield
    assert installed() == before


def linear_dtypes(context, run):
    seen = {}
    with observe(lambda e: e.op == "linear" and seen.update({e.module: e.outputs[0].dtype})), context:
        run()
    return seen


def test_scoped_entries_follow_named_modules():
    model, x = network(), torch.randn(2, 8)
    expected = {"0": torch.half, "1.2": torch.float, "2": torch.half}
    for called in (model, nn.DataParallel(model)):
        assert linear_dtypes(amp.auto_cast(custom_black_list={"linear@1"}), lambda: called(x)) == expected  # noqa: B023
    part = amp.auto_cast(custom_black_list={"linear@1.2"}, model=model)
    assert linear_dtypes(part, lambda: model[1](x)) == {"1.2": torch.float}
    with pytest.warns(UserWarning, match="matched no op"), amp.auto_cast(custom_black_list={"linear@1.2"}):
        model[1](x)


def test_calls_of_one_form_in_two_modules_keep_their_own_dtypes():
    model, seen = network(), []
    for layer in (model[0], model[1][2], model[2]):
        layer.register_forward_hook(lambda module, args, result: seen.append(result.dtype))
    for _ in range(2):  # the second block would warn, had its entry not been counted as matched
        with amp.auto_cast(custom_black_list={"linear@2"}):
            model(torch.ones(2, 8).half())
    assert seen == [torch.half, torch.half, torch.float] * 2


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_in_a_module_leaves_no_trace(error):
    class Failing(nn.Module):
        def forward(self, x):
            raise error

    with pytest.raises(error), amp.auto_cast():
        nn.Sequential(Failing())(torch.ones(1))
    assert list(linear_dtypes(amp.auto_cast(), lambda: network()(torch.ones(8)))) == ["0", "1.2", "2"]


COMPOSITES = {
    "attention": (lambda: nn.MultiheadAttention(8, 2), lambda module, x: module(x, x, x)[0]),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.1, "gelu"), lambda module, x: module(x)),
    "lstm": (lambda: nn.LSTM(8, 8, 2, dropout=0.3), lambda module, x: module(x)[0]),
    "gru": (lambda: nn.GRU(8, 8, bidirectional=True), lambda module, x: module(x)[1]),
    "cell": (lambda: nn.LSTMCell(8, 8), lambda module, x: module(x[0])[1]),
    "packed": (
        lambda: nn.GRU(8, 8),
        lambda module, x: module(nn.utils.rnn.pack_padded_sequence(x, [5, 3, 2]))[1],
    ),
}


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("name", COMPOSITES)
def test_composite_modules_run_low_and_track_fp32(name, device):
    make, call = COMPOSITES[name]
    first, module, x, runs = nn.Linear(8, 8), make(), torch.randn(5, 3, 8), []
    for enable in (False, True):
        torch.manual_seed(1)
        events = []
        with observe(events.append), amp.auto_cast(enable, device=device):
            y = call(module, first(x)).float()
        events = [(e.op, e.module, e.flops, e.decision.dtype) for e in events]
        runs.append((events, gradients(module, (y * torch.randn(y.shape)).sum())))
    (exact_events, exact), (events, low) = runs
    assert [each[:3] for each in events] == [each[:3] for each in exact_events]
    products = [dtype.name for _, _, flops, dtype in events if flops]
    assert len(products) > 1 and set(products) == {"float16"}
    assert (low - exact).norm() < 4 * torch.finfo(torch.half).eps * exact.norm()


def test_the_fused_inference_path_does_not_bypass_the_policy():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.no_grad():
        seen = linear_dtypes(
            amp.auto_cast(custom_black_list={"*@linear2"}), lambda: layer(torch.randn(2, 3, 8))
        )
    assert seen == {"self_attn": torch.half, "linear1": torch.half, "linear2": torch.float}


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.reentrant = network(), None

    def through(self, function, x):
        return (
            function(x) if self.reentrant is None else checkpoint(function, x, use_reentrant=self.reentrant)
        )

    def tail(self, x):
        x = self.through(self.net[1], x)
        with torch.autocast("cpu", enabled=False):
            return self.through(self.net[2], x.float())

    def forward(self, x):
        return self.through(self.tail, self.net[0](x))


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "bfloat16"},
        {"custom_black_list": {"linear@net.1.*"}},
        {"device": "npu-910"},
        {"device": "xpu2"},
    ],
)
def test_checkpoints_recompute_under_the_policy_of_the_forward_pass(settings, reentrant, inside):
    model, x, runs = Checkpointed(), torch.randn(4, 8), []
    for model.reentrant in (None, reentrant):
        torch.manual_seed(1)
        with amp.auto_cast(**settings):
            loss = model(x).square().sum()
        with amp.auto_cast(inside, level="OD"):
            runs.append(gradients(model, loss))
    assert torch.equal(*runs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_saturation_inside_a_checkpoint_reaches_the_scaler(reentrant):
    layer, x, scaler = (
        nn.Linear(1, 1),
        torch.full((1, 1), 100.0, requires_grad=True),
        amp.GradScaler(init_scale=1024.0),
    )
    with amp.auto_cast(device="npu-910"):
        loss = checkpoint(layer, x, use_reentrant=reentrant).sum()
    scaler.scale(loss).backward()
    assert layer.weight.grad.item() == 65504
    assert not scaler.unscale_(torch.optim.SGD(layer.parameters()))


def test_custom_functions_keep_the_policy_in_backward():
    seen = []

    def function(**options):
        class Square(torch.autograd.Function):
            @staticmethod
            @amp.custom_fwd(**options)
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x @ x

            @staticmethod
            @amp.custom_bwd
            def backward(ctx, grad):
                product = grad.float() @ ctx.saved_tensors[0].float()
                seen.append(product.dtype)
                return 2 * product

        return Square.apply

    x = torch.full((1, 1), 3.0, dtype=torch.half, requires_grad=True)
    with amp.auto_cast(dtype="bfloat16"):
        results = [function(device_type="cuda")(x), function(cast_inputs=torch.float32)(x)]
    for result in results:
        result.backward()
    assert [each.dtype for each in results] == seen == [torch.bfloat16, torch.float32]
    assert x.grad.item() == 12


def test_an_optimizer_inside_the_block_is_left_alone():
    weights = [nn.Parameter(torch.ones(3)) for _ in range(2)]
    for weight, enable in zip(weights, (False, True), strict=True):
        weight.grad = torch.full((3,), 1e-5)
        with amp.auto_cast(enable, level="O2", use_promote=False):
            torch.optim.Adam([weight]).step()
            with torch.no_grad():
                assert (weight.sqrt().dtype == torch.half) == enable
    assert torch.equal(*weights)


POLICIES = [
    {"enable": False},
    {},
    {"dtype": "bfloat16"},
    {"device": "xpu2"},
    {"device": "npu-910"},
    {"device": "gpu", "level": "OD"},
    {"custom_black_list": {"linear@1.*"}},
    {"level": "O2", "use_promote": False},
]


def test_threads_get_the_same_bits_as_alone():
    model, x = network().eval(), torch.randn(4, 8)

    def run(settings, barrier=None):
        mine, results = copy.deepcopy(model), []
        for _ in range(10):
            with amp.auto_cast(**settings):
                if barrier:
                    barrier.wait(30)
                loss = mine(x).square().sum()
            results.append(gradients(mine, loss))
        return torch.stack(results)

    alone, barrier, interval = list(map(run, POLICIES)), threading.Barrier(8), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            together = list(pool.map(run, POLICIES, [barrier] * 8))
    finally:
        sys.setswitchinterval(interval)
    assert all(map(torch.equal, alone, together))


def test_interleaved_tasks_get_the_same_bits_as_alone():
    model, x = network().eval(), torch.randn(4, 8)

    async def layers(steps):
        y = x
        for _ in range(steps):
            y = model(y)
            await asyncio.sleep(0)
        return y

    async def run(settings, steps):
        if settings is None:
            return await layers(steps)
        with amp.auto_cast(**settings):
            return await layers(steps)

    jobs = list(zip([*POLICIES, None], [3, 2, 5, 1, 4, 6, 3, 2, 7], strict=True))

    async def everything():
        return await asyncio.gather(*(run(*job) for job in jobs))

    for job, result in zip(jobs, asyncio.run(everything()), strict=True):
        alone = asyncio.run(run(*job))
        assert result.dtype == alone.dtype and torch.equal(result, alone)


def test_blocks_may_end_out_of_order():
    x = torch.ones(2, 2)

    @amp.auto_cast()
    def products():
        while True:
            yield x @ x

    paused = products()
    assert next(paused).dtype == torch.half
    assert (x @ x).dtype == torch.float
    with torch.autocast("cpu", torch.bfloat16), warnings.catch_warnings():
        assert (x @ x).dtype == torch.bfloat16
    with torch.device("meta"):
        paused.close()
        assert torch.ones(1).is_meta


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_a_scripted_module_warns_that_the_lists_do_not_reach_it():
    scripted = torch.jit.script(nn.Linear(2, 2))
    with pytest.warns(UserWarning, match="TorchScript"), amp.auto_cast():
        scripted(torch.ones(2))
