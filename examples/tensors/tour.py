"""Attributes, reductions, changes in place, and tensors on two GPUs."""

import softlane as torch

x = torch.tensor([[1.0, -2.0, 3.0], [4.0, 0.5, -6.0]])
print(x.shape, x.size(1), x.ndim, x.numel(), x.dtype, x.device, x.stride(), x.T.is_contiguous())

print(x.sum(), x.mean(), x.max(), x.min(), x.argmax())
print(x.sum(dim=0), x.mean(dim=1, keepdim=True), x.argmax(dim=1), sep="\n")
values, indices = x.max(dim=1)
print(values, indices, x.min(dim=0))

y = torch.ones(2, 3)
y.add_(x).mul_(2).sub_(1)
y[0, 1:].zero_()
print(y, y[y > 0], sep="\n")
print(y.fill_(7))

gpus = torch.cuda.device_count()
first, second = ("cuda:0", "cuda:1") if gpus > 1 else ("cpu", "cpu")
a = torch.arange(6.0, device=first).reshape(2, 3)
b = torch.full((3, 2), 0.5, device=second)
product = a @ b.to(a.device)
print(product, (a * b.T.to(first)).tolist(), sep="\n")
