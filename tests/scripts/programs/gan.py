"""A GAN whose generator trains once in six steps. Its arguments name the models that get an overflow."""

import sys

import torch
from torch import nn


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.grow, self.norm, self.out = nn.Linear(4, 32), nn.LayerNorm(32), nn.Linear(32, 8)

    def forward(self, z):
        return self.out(self.norm(self.grow(z)))


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.look, self.norm, self.score = nn.Linear(8, 32), nn.LayerNorm(32), nn.Linear(32, 1)

    def forward(self, x):
        return self.score(self.norm(self.look(x)).tanh())


torch.manual_seed(0)
generator, critic = Generator(), Critic()
for name, layer in (("generator", generator.grow), ("critic", critic.look)):
    layer.weight.data.mul_(1e5 if name in sys.argv else 1)
optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in (generator, critic)]
label, criterion = torch.empty(16, 1), nn.BCEWithLogitsLoss()
for step in range(1000):
    trains_generator = step % 6 == 5
    critic.requires_grad_(not trains_generator)
    optimizer = optimizers[not trains_generator]
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        if trains_generator:
            loss = criterion(critic(generator(torch.randn(16, 4))), label.fill_(1))
        else:
            loss = criterion(critic(torch.randn(16, 8)), label.fill_(step % 2))
    loss.backward()
    optimizer.step()
print("reached the end")
