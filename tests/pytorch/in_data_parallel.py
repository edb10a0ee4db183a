"""What test_sharded.py runs under torchrun: a patched model beside stock, under DDP and FSDP2."""

import functools

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from softlane.transformers import call_counts, patch, unpatch

dist.init_process_group("gloo")


def sharded(model, parts, **options):
    for name in parts:
        fully_shard(model.get_submodule(name), **options)
    return fully_shard(model, **options)


def outcome(prepare, wrap, has_labels):
    """Takes three steps, and reads the last one's logits after all of it."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=8, intermediate_size=8, num_hidden_layers=1,
        num_attention_heads=2, initializer_range=0.3, use_cache=False,
    )  # fmt: skip
    model = wrap(prepare(transformers.LlamaForCausalLM(config)))
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.5), []
    torch.manual_seed(dist.get_rank())
    for tokens in torch.randint(50, (3, 2, 6)):
        output = model(tokens, labels=tokens if has_labels else None)
        loss = (
            output.loss
            if has_labels
            else torch.nn.functional.cross_entropy(output.logits.mT, tokens)
        )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    weights = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    is_sharded = not isinstance(model, DistributedDataParallel)
    late = output.logits + 0 if is_sharded else None
    with torch.no_grad():
        predicted = model(tokens, labels=tokens).logits + 0
    if is_sharded:
        assert type(unpatch(model)(tokens, labels=tokens).logits) is torch.Tensor
    return losses, weights, late, predicted


WRAPPERS = {
    "DDP": DistributedDataParallel,
    "DDP that looks for unused parameters": functools.partial(
        DistributedDataParallel, find_unused_parameters=True
    ),
    "FSDP": lambda model: sharded(model, ["model.layers.0"]),
    "FSDP that reshards": lambda model: sharded(
        model, ["model.layers.0"], reshard_after_forward=True
    ),
    "FSDP with the output layer apart": lambda model: sharded(model, ["lm_head"]),
}
for name, wrapper in WRAPPERS.items():
    for labelled in (True, False):
        before = call_counts().softlane
        found, expected = (outcome(own, wrapper, labelled) for own in (patch, lambda model: model))
        torch.testing.assert_close(
            found, expected, rtol=1e-4, atol=1e-4, msg=lambda text: f"{name}: {text}"
        )
        # DDP then passes the logits through an autograd Function of its own.
        is_made = "unused" in name and not labelled
        assert call_counts().softlane - before == (1 if is_made else 4), (name, labelled)
print(f"rank {dist.get_rank()} passed")
dist.destroy_process_group()
