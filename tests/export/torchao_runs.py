"""Small models with biases, tied weights and awkward widths, and a step of them under an exported module."""

import contextlib
import copy

import torch

import amp


def module_of(source):
    names = {"__name__": "low_bit"}
    exec(source, names)
    return names


def converted(model, recipe, config=None, **policy):
    """Return a copy of the model that the exported module has converted."""
    source = amp.export.to_torchao(amp.Policy(recipe=recipe, **policy)).source
    return module_of(source)["convert"](copy.deepcopy(model), config)


def quantised_paths(model):
    return {path for path, each in model.named_modules() if type(each).__name__ == "QuantisedLinear"}


def emulation_config(recipe):
    """Return torchao's config for a device with no kernels for the recipe."""
    if recipe == "mxfp8":
        from torchao.prototype.moe_training.config import MXFP8TrainingOpConfig, MXFP8TrainingRecipe

        return MXFP8TrainingOpConfig.from_recipe(MXFP8TrainingRecipe.MXFP8_EMULATED_RCEIL)
    from dataclasses import replace

    from torchao.float8 import Float8LinearConfig

    return replace(Float8LinearConfig.from_recipe_name(recipe.removeprefix("fp8-")), emulate=True)


def model_and_batch(name, tokens=(3, 11), device="cpu"):
    """A vocabulary of 96 makes the tied head fit torchao's fp8. Nothing fits a width of 100."""
    import transformers

    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    ids = torch.randint(96, tokens)
    batch = {"input_ids": ids, "labels": ids.roll(1)}
    if name == "bert":
        config = transformers.BertConfig(
            vocab_size=96, hidden_size=64, intermediate_size=100, **sizes, **no_dropout
        )
        model = transformers.BertForMaskedLM(config)
    elif name == "qwen":
        config = transformers.Qwen2Config(
            vocab_size=96,
            hidden_size=64,
            intermediate_size=576,
            num_key_value_heads=1,
            tie_word_embeddings=True,
            **sizes,
        )
        model = transformers.Qwen2ForCausalLM(config)
    else:
        config = transformers.ViTConfig(
            hidden_size=96, intermediate_size=576, image_size=16, patch_size=4, num_labels=10, **sizes
        )
        model = transformers.ViTForImageClassification(config)
        batch = {"pixel_values": torch.randn(3, 3, 16, 16), "labels": torch.tensor([1, 4, 7])}
    for each in model.modules():
        if isinstance(each, torch.nn.Linear) and each.bias is not None:
            torch.nn.init.normal_(
                each.bias, std=0.3
            )  # they start at zero, where a dropped one would not show
    return model.to(device), {key: value.to(device) for key, value in batch.items()}


def step(model, batch, context=None):
    """Return the logits, and the gradients of the biases and of the other weights, each as one vector."""
    model.zero_grad()
    with context or contextlib.nullcontext():
        output = model(**batch)
    output.loss.backward()
    gradients = {name: each.grad.flatten() for name, each in model.named_parameters()}
    biases = [each for name, each in gradients.items() if name.endswith("bias")]
    others = [each for name, each in gradients.items() if not name.endswith("bias")]
    return output.logits.detach(), torch.cat(biases), torch.cat(others)


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


# Rounding to E4M3 is off by 2.7% in root mean square, and independent errors add as squares. Up to 12 factors
# lie on the way to the logits, and twice as many on the way to a gradient.
LIMITS = tuple(0.027 * factors**0.5 for factors in (12, 24, 24))


def assert_steps_agree(actual, expected):
    errors = [error(*pair) for pair in zip(actual, expected, strict=True)]
    assert all(each < limit for each, limit in zip(errors, LIMITS, strict=True)), errors
