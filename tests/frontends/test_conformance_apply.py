"""`amp.apply` on every front end."""

import asyncio
import copy
import pickle

import pytest
from helpers import BF16, FP16, FP32, assert_same_bits, randn

import amp

SCOPED = amp.Policy(custom_black_list={"linear@1"})


@pytest.fixture
def model(end):
    return end.nn.Sequential(end.nn.Sequential(end.nn.Linear(8, 16), end.nn.GELU()), end.nn.Linear(16, 4))


@pytest.fixture
def x(end):
    return end.tensor(randn(3, 8))


def test_a_model_runs_as_in_a_block_until_the_policy_is_taken_off(end, model, x):
    exact = end.numpy(model(x))
    with amp.auto_cast(policy=SCOPED):
        expected = end.numpy(model(x))
    assert amp.apply(model, SCOPED) is model
    assert_same_bits(end.numpy(model(x)), expected)
    assert [end.dtype(each) for each in (model[0](x), model[1](model[0](x)), x @ x.T)] == [FP16, FP32, FP32]
    assert_same_bits(end.numpy(amp.apply(model, None)(x)), exact)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_the_policy(end, model, x, duplicate):
    assert end.dtype(duplicate(amp.apply(model, amp.Policy()))(x)) == FP16


def test_a_copy_of_a_part_leaves_the_rest_behind(model):
    copy.deepcopy(amp.apply(model, SCOPED)[1], memo := {})
    assert id(model[1].weight) in memo and id(model[0][0].weight) not in memo


def test_a_part_can_have_a_policy_of_its_own(end, model, x):
    amp.apply(model[0], amp.Policy(dtype="bfloat16"))
    with amp.auto_cast():
        assert (end.dtype(model[0](x)), end.dtype(model(x))) == (BF16, FP16)


def test_what_another_library_put_on_the_instance_stays(end, model, x):
    body = model[0]
    model.forward = theirs = lambda x: body(x)
    assert amp.apply(model, amp.Policy())(x).shape == (3, 16) and end.dtype(model(x)) == FP16
    assert amp.apply(model, None).forward is theirs


@pytest.mark.filterwarnings("error")
def test_an_entry_covers_an_op_that_reads_the_modules_weight_from_outside(end, model, x):
    with amp.auto_cast(custom_black_list={"matmul@1"}):
        assert end.dtype(model(x) @ end.as_linear_weight(model[1].weight)) == FP32
    layers = end.nn.Sequential(end.nn.Linear(8, 8), end.nn.Linear(8, 8))
    with amp.auto_cast(custom_black_list={"*@1"}, model=layers):
        assert [end.dtype(x @ layer.weight.T) for layer in layers] == [FP16, FP32]


def test_bad_arguments_change_nothing(end, model, x, tmp_path):
    amp.apply(model, amp.Policy())
    with pytest.raises(TypeError, match="takes a module"):
        amp.apply(lambda x: x, SCOPED)
    with pytest.raises(TypeError, match="must be a Policy"):
        amp.apply(model, {"dtype": "float16"})
    with pytest.raises(FileNotFoundError):
        amp.apply(model, tmp_path / "missing.toml")
    assert end.dtype(model(x)) == FP16
    with pytest.warns(UserWarning, match="'linear@haed' matches no module"):
        amp.apply(model, amp.Policy(custom_black_list={"linear@haed"}))


def test_apply_casts_every_kind_of_method_from_its_first_call_of_a_module(end):
    class Model(end.ops.nn.Linear):
        def before_and_after(self):
            return end.product_dtype(), end.dtype(self(end.floats([1, 1]))), end.product_dtype()

        def items(self):
            yield self.before_and_after()

        async def answer(self):
            return self.before_and_after()

        async def stream(self):
            yield self.before_and_after()

    async def awaited():
        return [await model.answer(), *[each async for each in model.stream()]]

    model = amp.apply(Model(2, 2, **end.placement), amp.Policy(dtype="bfloat16"))
    assert [model.before_and_after(), *model.items(), *asyncio.run(awaited())] == [(FP32, BF16, BF16)] * 4
    with amp.auto_cast(False):
        assert [model.before_and_after(), *model.items()] == [(FP32,) * 3] * 2
