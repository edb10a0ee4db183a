import io

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

generator = np.random.default_rng(0)
images = torch.tensor(generator.normal(size=(64, 1, 4, 4)), dtype=torch.float32)
labels = images.flatten(1)[:, :3].argmax(1)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.flatten = nn.Flatten()
        self.layers = nn.Sequential(
            nn.Linear(16, 12),
            nn.Tanh(),
            nn.Dropout(0.0),
            nn.Linear(12, 8),
            nn.Sigmoid(),
            nn.Linear(8, 3),
        )

    def forward(self, x):
        return F.log_softmax(self.layers(self.flatten(x)), dim=1)


def start():
    model = Network()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(torch.tensor(generator.normal(size=tuple(parameter.shape)) / 3))
    return model, torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=0.1)


def train(model, optimizer, epochs):
    model.train()
    for _ in range(epochs):
        for first in range(0, 64, 16):
            x, y = images[first : first + 16], labels[first : first + 16]
            output = model(x)
            loss = nn.NLLLoss()(output, y) + nn.MSELoss()(output.exp(), F.one_hot(y, 3).float())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    model.eval()
    with torch.inference_mode():
        correct = (model(images).argmax(1) == labels).type(torch.float).sum().item()
    print(f"loss {loss.item():.3f}, {correct:.0f} correct")
    return loss.item()


model, optimizer = start()
print(model)
loss = train(model, optimizer, 2)
file = io.BytesIO()
states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
torch.save({"epoch": 2, "loss": loss, "name": "tiny", **states}, file)
unbroken = train(model, optimizer, 2)

checkpoint = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
model, optimizer = start()
model.load_state_dict(checkpoint["model"])
optimizer.load_state_dict(checkpoint["optimizer"])
print(checkpoint["epoch"], checkpoint["name"], checkpoint["loss"] == loss)
assert train(model, optimizer, 2) == unbroken
