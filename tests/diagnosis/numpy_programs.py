"""Plain NumPy programs in three common styles. Each builder returns (weights, loss_fn, batches), in fp64."""

import numpy as np

TOKENS, HIDDEN, WIDTH, HEADS = 24, 32, 32, 4


def rnn_step(p, batch, seed=lambda dy: dy):
    """Column vectors, `np.dot`, a state from `np.zeros`, and a loss summed in Python."""
    xs, hs, ps, loss = {}, {-1: np.zeros((HIDDEN, 1))}, {}, 0
    inputs, targets = batch
    for t, (token, target) in enumerate(zip(inputs, targets, strict=True)):
        xs[t] = np.zeros((TOKENS, 1))
        xs[t][token] = 1
        hs[t] = np.tanh(np.dot(p["Wxh"], xs[t]) + np.dot(p["Whh"], hs[t - 1]) + p["bh"])
        y = np.dot(p["Why"], hs[t]) + p["by"]
        e = np.exp(y - np.max(y))
        ps[t] = e / np.sum(e)
        loss += -np.log(ps[t][target, 0] + 1e-12)
    d = {name: np.zeros_like(weight) for name, weight in p.items()}
    later = np.zeros_like(hs[0])
    for t in reversed(range(len(inputs))):
        dy = np.copy(ps[t])
        dy[targets[t]] -= 1
        dy = seed(dy)
        d["Why"] += np.dot(dy, hs[t].T)
        d["by"] += dy
        raw = (1 - hs[t] * hs[t]) * (np.dot(p["Why"].T, dy) + later)
        d["bh"] += raw
        d["Wxh"] += np.dot(raw, xs[t].T)
        d["Whh"] += np.dot(raw, hs[t - 1].T)
        later = np.dot(p["Whh"].T, raw)
    return loss, d


def scaled_rnn_step(p, batch, scaler):
    return rnn_step(p, batch, scaler.scale)


def rnn(planted=None, step=rnn_step):
    rng = np.random.default_rng(0)
    shapes = {"Wxh": (HIDDEN, TOKENS), "Whh": (HIDDEN, HIDDEN), "Why": (TOKENS, HIDDEN)}
    weights = {name: 0.1 * rng.standard_normal(shape) for name, shape in shapes.items()}
    weights |= {"bh": np.zeros((HIDDEN, 1)), "by": np.zeros((TOKENS, 1))}
    if planted:
        weights[planted][3, 5] = 1e5
    texts = rng.integers(TOKENS, size=(2, 9)).tolist()
    return weights, step, [(text[:-1], text[1:]) for text in texts]


def linear(x, w, b):
    return x @ w + b


def norm(x, g, b):
    return (
        g * (x - np.mean(x, axis=-1, keepdims=True)) / np.sqrt(np.var(x, axis=-1, keepdims=True) + 1e-5) + b
    )


def softmax(x):
    e = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return e / np.sum(e, axis=-1, keepdims=True)


def gpt_logits(p, tokens):
    """Nested dicts and lists, heads by `np.split`, an additive mask, and a tied output layer."""
    x = p["wte"][tokens] + p["wpe"][range(len(tokens))]
    mask = (1 - np.tri(len(tokens), dtype=x.dtype)) * -1e10
    for block in p["blocks"]:
        qkv = np.split(linear(norm(x, **block["ln_1"]), **block["attn"]["c_attn"]), 3, axis=-1)
        heads = zip(*(np.split(each, HEADS, axis=-1) for each in qkv), strict=True)
        mixed = [softmax(q @ k.T / np.sqrt(q.shape[-1]) + mask) @ v for q, k, v in heads]
        x = x + linear(np.hstack(mixed), **block["attn"]["c_proj"])
        h = linear(norm(x, **block["ln_2"]), **block["mlp"]["c_fc"])
        h = 0.5 * h * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
        x = x + linear(h, **block["mlp"]["c_proj"])
    return norm(x, **p["ln_f"]) @ p["wte"].T


def gpt_loss(p, tokens):
    chances = softmax(gpt_logits(p, tokens[:-1]))
    return -np.mean(np.log(chances[np.arange(len(tokens) - 1), tokens[1:]]))


def gpt(planted=None):
    rng = np.random.default_rng(0)

    def dense(inputs, outputs):
        return {"w": 0.1 * rng.standard_normal((inputs, outputs)), "b": np.zeros(outputs)}

    def gain():
        return {"g": np.ones(WIDTH), "b": np.zeros(WIDTH)}

    def block():
        attn = {"c_attn": dense(WIDTH, 3 * WIDTH), "c_proj": dense(WIDTH, WIDTH)}
        mlp = {"c_fc": dense(WIDTH, 4 * WIDTH), "c_proj": dense(4 * WIDTH, WIDTH)}
        return {"ln_1": gain(), "attn": attn, "ln_2": gain(), "mlp": mlp}

    tables = {"wte": dense(TOKENS, WIDTH)["w"], "wpe": dense(16, WIDTH)["w"]}
    weights = {**tables, "blocks": [block() for _ in range(3)], "ln_f": gain()}
    if planted:
        weight = weights
        for key in planted.split("."):
            weight = weight[int(key) if key.isdigit() else key]
        weight *= 2e5
    return weights, gpt_loss, rng.integers(TOKENS, size=(2, 13)).tolist()


def net_step(p, batch, seed=lambda dy: dy, weight=1.0):
    """Weights in a list, the `.dot` method, and a write through a mask."""
    (w1, b1), (w2, b2) = p
    x, y = batch
    h = np.maximum(0, x @ w1 + b1)
    gap = h.dot(w2) + b2 - y
    loss = np.mean(gap**2 * weight)
    dy = seed(2 * weight * gap / gap.size)
    dh = dy.dot(w2.T)
    dh[h <= 0] = 0
    return float(loss), [(x.T @ dh, dh.sum(0)), (h.T.dot(dy), dy.sum(0))]


def net(step=net_step):
    rng = np.random.default_rng(0)
    weights = [(0.3 * rng.standard_normal(shape), np.zeros(shape[1])) for shape in ((12, 40), (40, 3))]
    return weights, step, [(rng.standard_normal((64, 12)), rng.standard_normal((64, 3)))]


def broken_rnn():
    return rnn("Whh")


def broken_gpt():
    return gpt("blocks.1.mlp.c_proj.w")
