import numpy as np
import torch

grid = torch.tensor([[1, 2], [3, 4]])
print(torch.ones_like(grid), torch.zeros_like(grid, dtype=torch.float))
print(torch.rand_like(grid, dtype=torch.float).shape, torch.randn_like(grid.double()).dtype)
print(torch.from_numpy(np.eye(2)), torch.eye(2, 3), torch.linspace(0, 1, 5))
x = torch.arange(12.0).reshape(3, 4) - 5
x[:, 1] = 0
print(torch.cat([x, x], dim=1), torch.stack([x[0], x[1]], dim=-1), x.flatten()[-3:])
print(x.mm(x.T), x**2, 2 ** x[0], x.abs().sqrt(), x.clamp(min=-1, max=2), (x / 3).round())
print(torch.sigmoid(x[1]), torch.tanh(x[1]), x.std(), x.std(dim=0), torch.round(x / 7, decimals=2))
print(torch.where((x > 0) & ~(x > 4) | x.eq(-5), x, 0.0), x.masked_fill(x < 0, float("-inf")))
values, indices = torch.topk(x + torch.arange(4) / 8, 2)
print(values, indices, x.gather(1, indices), torch.allclose(x, x + 1e-9), x.type(torch.int64))
print(sorted(torch.randperm(5).tolist()), torch.multinomial(torch.tensor([0.0, 3.0, 0.0]), 1))
