"""Held out: finished models that 16 bits harm."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from verdict_suite.case import BF16, FP16, Serving, harmed
from verdict_suite.parts import (
    Pair,
    class_loss,
    error_rate,
    fitted,
    fixed_linear,
    mlp,
    predict,
    regression_loss,
    rotation,
    squared_error,
)


class Viterbi(nn.Module):
    """The best path, where every change of state has the same cost."""

    def forward(self, emissions: Tensor) -> Tensor:
        score, pointers = emissions[:, 0], []
        for frame in emissions[:, 1:].unbind(1):
            best, leader = score.max(1, keepdim=True)
            pointers.append(torch.where(score > best - 2, torch.arange(4), leader))
            score = torch.maximum(score, best - 2) + frame
        path = [score.argmax(1, True)]
        for pointer in reversed(pointers):
            path.append(pointer.gather(1, path[-1]))
        return torch.cat(path[::-1], 1)


@harmed(BF16, ("add", "1"), ("sub", "1"), held_out=True)
def viterbi_scores_pile_up() -> Serving:
    """Speakers are decoded over 160 frames. Path scores run to thousands, and stop telling paths apart."""
    voices = rotation(8)[:4]

    def batch() -> Pair:
        speakers = torch.randint(4, (16, 16)).repeat_interleave(10, 1)
        return 2 * voices[speakers] + 0.8 * torch.randn(16, 160, 8), speakers

    return Serving(nn.Sequential(fixed_linear(voices, bias=-20.0), Viterbi()), batch, predict, error_rate)


class LastDiffusionStep(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("kept", (1 - torch.linspace(1e-4, 2e-2, 1000)).cumprod(0))

    def forward(self, x: Tensor, clean: Tensor, step: int) -> Tensor:
        now, then = self.kept.to(clean.dtype)[[step, step - 4]]
        noise = (x - now.sqrt() * clean) / (1 - now).sqrt()
        return then.sqrt() * clean + (1 - then).sqrt() * noise


class Sampler(nn.Module):
    def __init__(self, denoiser: nn.Module) -> None:
        super().__init__()
        self.denoiser, self.scheduler = denoiser, LastDiffusionStep()

    def forward(self, x: Tensor) -> Tensor:
        for step in range(20, 0, -4):
            x = self.scheduler(x, self.denoiser(x), step)
        return x


@harmed(BF16, ("cast", "scheduler"), ("sub", "scheduler"), ("div", "scheduler"), held_out=True)
def noise_schedule_cast_to_the_model() -> Serving:
    """A DDIM sampler casts its schedule to the model's dtype. The last step then divides by 1 - 1."""

    def batch() -> Pair:
        clean = torch.randn(64, 4).sign()
        return clean + 0.1 * torch.randn(64, 4), clean

    return Serving(Sampler(fitted(mlp(4, 32, 4), batch, regression_loss)), batch, predict, squared_error)


class Propagation(nn.Module):
    def forward(self, links: Tensor, h: Tensor) -> Tensor:
        for _ in range(4):
            h = links @ h
        return F.normalize(h, dim=-1)


class Communities(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encode, self.propagate, self.head = nn.Linear(4, 8), Propagation(), mlp(8, 16, 4)

    def forward(self, graph: Pair) -> Tensor:
        return self.head(self.propagate(graph[0], self.encode(graph[1])))


@harmed(FP16, ("matmul", "propagate"), held_out=True)
def sum_aggregation_on_a_denser_graph() -> Serving:
    """A graph network that sums over four hops is served on a graph with more neighbours than it knew."""

    def graph(nodes: int) -> tuple[Pair, Tensor]:
        group = torch.randint(4, (nodes,))
        links = torch.rand(nodes, nodes) < torch.where(group[:, None] == group, 0.5, 0.005)
        return (links.float(), F.one_hot(group, 4) + 0.5 * torch.randn(nodes, 4)), group

    def serve(model: nn.Module, batch: tuple[Pair, Tensor]) -> Tensor:
        return model(batch[0]).argmax(1)

    return Serving(
        fitted(Communities(), lambda: graph(64), class_loss), lambda: graph(256), serve, error_rate
    )


class GaussianProcess(nn.Module):
    def __init__(self, sites: Tensor, readings: Tensor) -> None:
        super().__init__()
        self.register_buffer("sites", sites)
        covariance = self.kernel(sites).double() + 1e-3 * torch.eye(len(sites))
        self.readout = fixed_linear(torch.linalg.solve(covariance, readings.double()).T.float())

    def kernel(self, x: Tensor) -> Tensor:
        return torch.exp(-0.5 * (x - self.sites.T).square())

    def forward(self, x: Tensor) -> Tensor:
        return self.readout(self.kernel(x))


@harmed(FP16, ("linear", "readout"), held_out=True)
def gaussian_process_weights_cancel() -> Serving:
    """A Gaussian process with little jitter predicts from weights in the hundreds, of opposite signs."""

    def batch() -> Pair:
        x = 6 * torch.rand(256, 1) - 3
        return x, torch.sin(2 * x)

    sites, truth = batch()
    model = GaussianProcess(sites, truth + 0.3 * torch.randn_like(truth))
    return Serving(model, batch, predict, squared_error)


class HistoryPool(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.score = nn.Linear(8, 1)

    def forward(self, h: Tensor, seen: Tensor) -> Tensor:
        scores = self.score(h)
        weights = (scores + (1 - seen.to(scores.dtype)) * -1e9).softmax(1)
        return (weights * h * seen).sum(1)


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.items, self.pool, self.head = nn.Embedding(40, 8), HistoryPool(), mlp(8, 16, 1)

    def forward(self, history: Tensor) -> Tensor:
        return self.head(self.pool(self.items(history), history[..., None] > 0))


@harmed(FP16, ("mul", "pool"), ("softmax", "pool"), held_out=True)
def new_users_have_no_history() -> Serving:
    """A mask of -1e9 becomes -inf. That is harmless, but for the odd user whose history is all padding."""
    taste = torch.randn(40)

    def batch() -> Pair:
        seen = torch.arange(6) < torch.randint(1, 7, (64, 1)) * (torch.rand(64, 1) > 0.03)
        history = torch.randint(1, 40, (64, 6)) * seen
        rating = (taste[history] * seen).sum(1, True) / seen.sum(1, True).clamp(min=1)
        return history, rating + 0.1 * torch.randn(64, 1)

    return Serving(fitted(Recommender(), batch, regression_loss), batch, predict, squared_error)
