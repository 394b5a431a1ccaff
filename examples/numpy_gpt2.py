"""GPT-2's forward pass in plain NumPy, on the weights of distilbert/distilgpt2.

    python examples/numpy_gpt2.py "The first computers were" [--tokens 20]

The lines that end in `# casting` are all that mixed precision adds to the fp32 program.
"""

import argparse
import math

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import amp  # casting

MODEL = "distilbert/distilgpt2"
HEADS = 12


def load_weights():
    """Return the weights as a nest of fp32 arrays, such as `params["blocks"][3]["mlp"]["up"]["w"]`."""
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))

    def layer(name):
        return {"w": stored[f"transformer.{name}.weight"], "b": stored[f"transformer.{name}.bias"]}

    params = {
        "tokens": stored["transformer.wte.weight"],
        "positions": stored["transformer.wpe.weight"],
        "blocks": [
            {
                "norm1": layer(f"h.{i}.ln_1"),
                "attention": {"qkv": layer(f"h.{i}.attn.c_attn"), "out": layer(f"h.{i}.attn.c_proj")},
                "norm2": layer(f"h.{i}.ln_2"),
                "mlp": {"up": layer(f"h.{i}.mlp.c_fc"), "down": layer(f"h.{i}.mlp.c_proj")},
            }
            for i in range(sum(name.endswith("ln_1.weight") for name in stored))
        ],
        "norm": layer("ln_f"),
    }
    params = amp.asarray(params)  # casting
    return params


def load_tokenizer():
    return Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))


def linear(x, w, b):
    return x @ w + b


def layer_norm(x, w, b):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * w + b


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def attention(x, qkv, out):
    q, k, v = (each.reshape(len(x), HEADS, -1).swapaxes(0, 1) for each in np.split(linear(x, **qkv), 3, -1))
    scores = np.where(np.tri(len(x), dtype=bool), q / math.sqrt(q.shape[-1]) @ k.mT, -np.inf)
    return linear(np.hstack(list(softmax(scores) @ v)), **out)


def mlp(x, up, down):
    h = linear(x, **up)
    return linear(0.5 * h * (1 + np.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3))), **down)


@amp.auto_cast()  # casting
def forward(params, ids):
    """Return, for each position, the logits of the next token."""
    x = params["tokens"][ids] + params["positions"][: len(ids)]
    for block in params["blocks"]:
        x = x + attention(layer_norm(x, **block["norm1"]), **block["attention"])
        x = x + mlp(layer_norm(x, **block["norm2"]), **block["mlp"])
    return layer_norm(x, **params["norm"]) @ params["tokens"].T


def main():
    parser = argparse.ArgumentParser(description="Continue a text with the likeliest tokens.")
    parser.add_argument("prompt", nargs="?", default="The first computers were")
    parser.add_argument("--tokens", type=int, default=20)
    arguments = parser.parse_args()
    params = load_weights()
    tokenizer = load_tokenizer()
    ids = tokenizer.encode(arguments.prompt).ids
    for _ in range(arguments.tokens):
        ids.append(int(forward(params, ids)[-1].argmax()))
    print(tokenizer.decode(ids))


if __name__ == "__main__":
    main()
