import math

import torch

x = torch.linspace(-math.pi, math.pi, 200)
y = torch.tanh(x)
weights = torch.zeros(3, requires_grad=True)
for _ in range(100):
    guess = weights[0] + weights[1] * x + weights[2] * x**3
    loss = (guess - y).pow(2).mean()
    loss.backward()
    with torch.no_grad():
        weights -= 1e-3 * weights.grad
        weights.grad = None
print(f"{loss.item():.4f}", weights.grad_fn, guess.grad_fn.name(), type(loss.grad_fn).__name__)
with torch.inference_mode():
    print((weights * 2).requires_grad, (weights * 2).grad_fn)
