"""A character RNN in plain NumPy, with hand-written gradients and Adagrad.

    python examples/numpy_char_rnn.py [text file] [--steps 300]
    AMP_DEVICE=npu-910 python examples/numpy_char_rnn.py

The lines that end in `# casting` and `# scaling` are all that mixed precision adds to the float64 program.
"""

import argparse
from pathlib import Path

import numpy as np

import amp  # casting

HIDDEN = 128
LENGTH = 16
BATCH = 32
LEARNING_RATE = 0.03
DEFAULT_TEXT = Path(__file__).parents[1] / "LICENSE"
scaler = amp.GradScaler()  # scaling


def initial_weights(letters, random):
    return {
        "Wxh": 0.1 * random.standard_normal((letters, HIDDEN)),
        "Whh": 0.02 * random.standard_normal((HIDDEN, HIDDEN)),
        "Why": 0.02 * random.standard_normal((HIDDEN, letters)),
        "bh": np.zeros(HIDDEN),
        "by": np.zeros(letters),
    }


def advance(params, x, h):
    """Return the next state, and the probability of each next letter."""
    h = np.tanh(np.dot(x, params["Wxh"]) + np.dot(h, params["Whh"]) + params["bh"])
    y = np.dot(h, params["Why"]) + params["by"]
    powers = np.exp(y - y.max(axis=-1, keepdims=True))
    return h, powers / powers.sum(axis=-1, keepdims=True)


@amp.auto_cast()  # casting
def loss_and_gradients(params, window):
    """Return the loss and its gradients.

    `window` holds LENGTH + 1 rows of BATCH letters. Each row is to predict the next."""
    xs = np.eye(len(params["by"]))[window]
    hs = [np.zeros((BATCH, HIDDEN))]
    ps = []
    loss = 0.0
    for t in range(LENGTH):
        h, p = advance(params, xs[t], hs[t])
        hs.append(h)
        ps.append(p)
        loss -= np.log(p[np.arange(BATCH), window[t + 1]]).mean() / LENGTH

    gradients = {name: np.zeros_like(weight) for name, weight in params.items()}
    from_later = np.zeros((BATCH, HIDDEN))
    for t in reversed(range(LENGTH)):
        dy = (ps[t] - xs[t + 1]) / (LENGTH * BATCH)
        dy = scaler.scale(dy)  # scaling
        gradients["Why"] += np.dot(hs[t + 1].T, dy)
        gradients["by"] += dy.sum(axis=0)
        dz = (1 - hs[t + 1] ** 2) * (np.dot(dy, params["Why"].T) + from_later)
        gradients["Wxh"] += np.dot(xs[t].T, dz)
        gradients["Whh"] += np.dot(hs[t].T, dz)
        gradients["bh"] += dz.sum(axis=0)
        from_later = np.dot(dz, params["Whh"].T)
    return float(loss), gradients


def adagrad(params, gradients, squares):
    for name, gradient in gradients.items():
        np.clip(gradient, -1, 1, out=gradient)
        squares[name] += gradient * gradient
        params[name] -= LEARNING_RATE * gradient / np.sqrt(squares[name] + 1e-4)


def train(text, steps):
    """Train, and return the weights and each step's loss."""
    alphabet, codes = np.unique(list(text), return_inverse=True)
    random = np.random.default_rng(0)
    params = initial_weights(len(alphabet), random)
    params = amp.asarray(params)  # casting
    squares = {name: np.zeros_like(weight) for name, weight in params.items()}
    losses = []
    for _ in range(steps):
        window = codes[np.arange(LENGTH + 1)[:, None] + random.integers(len(codes) - LENGTH, size=BATCH)]
        loss, gradients = loss_and_gradients(params, window)
        if scaler.unscale_(gradients):  # scaling
            adagrad(params, gradients, squares)
        scaler.update()  # scaling
        losses.append(loss)
    return params, losses


def sample(params, alphabet, count):
    random = np.random.default_rng(0)
    h = np.zeros(HIDDEN, params["bh"].dtype)
    codes = [0]
    for _ in range(count):
        h, p = advance(params, np.eye(len(alphabet), dtype=h.dtype)[codes[-1]], h)
        codes.append(random.choice(len(alphabet), p=p))
    return "".join(alphabet[code] for code in codes)


def main():
    parser = argparse.ArgumentParser(description="Train a character RNN, and sample from it.")
    parser.add_argument("text", nargs="?", type=Path, default=DEFAULT_TEXT)
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()
    text = " ".join(arguments.text.read_text("utf-8").split())
    params, losses = train(text, arguments.steps)
    print(f"loss {losses[0]:.3f} at first, and {np.mean(losses[-20:]):.3f} over the last steps")
    print(sample(params, sorted(set(text)), 200))


if __name__ == "__main__":
    main()
