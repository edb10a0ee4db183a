"""Trains a softmax classifier on scikit-learn's handwritten digits."""

import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import softlane as sl

STEPS, LEARNING_RATE, MOMENTUM = 500, 0.5, 0.9


def main() -> None:
    """Trains by gradient descent, and prints the accuracy on a held-out quarter."""
    sl.show_config()
    pixels, labels = load_digits(return_X_y=True)
    features = np.c_[pixels / 16, np.ones(len(pixels))].astype(np.float32)
    x, x_held_out, y, y_held_out = train_test_split(
        features, labels, stratify=labels, random_state=0
    )

    weights = np.zeros((x.shape[1], 10), np.float32)
    velocity = np.zeros_like(weights)
    print(f"\nTraining on {len(x)} digits")
    start = time.perf_counter()
    for step in range(1, STEPS + 1):
        logits = x @ weights
        loss, grad = sl.cross_entropy_with_grad(logits, y, out=logits)
        velocity = MOMENTUM * velocity + x.T @ grad
        weights -= LEARNING_RATE * velocity
        if step % 100 == 0:
            print(f"  step {step}: loss {loss:.4f}")
    print(f"  {time.perf_counter() - start:.2f} s")

    predicted = sl.softmax(x_held_out @ weights).argmax(1)
    print(f"Held-out accuracy: {np.mean(predicted == y_held_out):.1%} of {len(y_held_out)} digits")


if __name__ == "__main__":
    main()
