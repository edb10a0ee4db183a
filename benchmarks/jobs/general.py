"""Jobs that have no language model."""

import numpy as np
import ot
import torch
import transformers
from torch import nn

import softlane.torch as st
from benchmarks.jobs import Pair, training_step, under
from examples.sinkhorn import sinkhorn


def segmentation(is_small: bool) -> Pair:
    """A network of four convolutions gives 150 classes for each pixel of 4 images of 256 x 256."""
    side = 16 if is_small else 256
    layers = [
        layer
        for inputs, outputs, stride in ((3, 32, 2), (32, 64, 2), (64, 64, 1))
        for layer in (nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())
    ]
    model = nn.Sequential(*layers, nn.Conv2d(64, 150, 1), nn.Upsample(side, mode="bilinear"))
    images, labels = torch.randn(4, 3, side, side), torch.randint(150, (4, side, side))
    step = training_step(model, lambda: nn.functional.cross_entropy(model(images), labels))
    return under(st.enable, step)


def recommender(is_small: bool) -> Pair:
    """Two towers of 64 features, in which each of 4096 users has the others' items as negatives."""
    batch = 32 if is_small else 4096
    towers = nn.ModuleList(
        nn.Sequential(nn.Embedding(20000, 64), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64))
        for _ in range(2)
    )
    (users, items), labels = torch.randint(20000, (2, batch)), torch.arange(batch)
    step = training_step(
        towers, lambda: nn.functional.cross_entropy(towers[0](users) @ towers[1](items).T, labels)
    )
    return under(st.enable, step)


def resnet(is_small: bool) -> Pair:
    """ResNet-18 on 8 images of 224 x 224, whose loss is next to nothing of its work."""
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    model, side = transformers.ResNetForImageClassification(config), 32 if is_small else 224
    images, labels = torch.randn(8, 3, side, side), torch.randint(1000, (8,))
    return under(st.enable, training_step(model, lambda: model(images, labels=labels).loss))


def transport(is_small: bool) -> Pair:
    """Ten of Sinkhorn's iterations between two clouds of 2000 points, beside POT's."""
    points = 50 if is_small else 2000
    cost, mass = ot.dist(*np.random.default_rng(0).random((2, points, 2))), np.ones(points) / points
    options = {"numItermax": 10, "stopThr": 0, "warn": False}
    return (
        lambda: ot.bregman.sinkhorn_log(mass, mass, cost, 0.01, **options),
        lambda: sinkhorn(mass, mass, cost, 0.01, 10),
    )
