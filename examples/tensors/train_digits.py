"""Trains a network of two layers on scikit-learn's handwritten digits."""

import argparse

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import softlane as torch
from softlane import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--autocast", action="store_true", help="run the products in float16")
options = parser.parse_args()

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pixels, labels = load_digits(return_X_y=True)
x, x_held_out, y, y_held_out = (
    torch.tensor(part, device=device)
    for part in train_test_split(
        pixels.astype("float32") / 16, labels, stratify=labels, random_state=0
    )
)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scaler = torch.GradScaler(device.type, enabled=options.autocast)

for epoch in range(1, 21):
    for start in range(0, len(x), 64):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16, enabled=options.autocast):
            loss = criterion(model(x[start : start + 64]), y[start : start + 64])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    if epoch % 5 == 0:
        print(f"epoch {epoch}: loss {loss:.4f}")

with torch.no_grad():
    is_right = model.eval()(x_held_out).argmax(dim=1) == y_held_out
print(f"Held-out accuracy: {is_right.float().mean():.1%} of {len(is_right)} digits, on {device}")
