"""Writes what format version 2 has added to the folder that is the argument.

version_2 was made by running this with commit f0070d7 on the path, and must never be made again.
"""

import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import softlane as sl
import softlane.torch as st
import softlane.transformers

LOSS = -100, "mean", 0.25, None, 5.0, 2.0, 0.0
SCORES = -100, "none", 0.0, -1, 5.0, 2.0, 0.0
DISTILLATION = 0.0, 2.0, None, None, "mean", 1.0, 1.0


class RowOperators(torch.nn.Module):
    def forward(self, x, y, teacher):
        ops, one = torch.ops.softlane, torch.ones(())
        p = st.softmax(x, 1, scale=0.5, mask=teacher, causal=True)
        loss, statistics = ops.loss(x, y, None, None, x.dtype, *LOSS)
        divergence, summary = ops.distillation(x, teacher, None, *DISTILLATION)
        return {
            "softmax": p,
            "softmax_backward": ops.scaled_softmax_backward(x, p, [1], x.dtype, False, 0.5),
            "logsumexp": st.logsumexp(x, 1, scale=0.5, bias=teacher),
            "loss": loss,
            "loss_backward": ops.loss_backward(
                x, y, None, None, statistics, None, one, None, *LOSS
            ),
            "token_logprobs": tuple(st.token_logprobs(x, y, softcap=5.0, temperature=2.0)),
            "distillation": divergence,
            "distillation_backward": ops.distillation_backward(
                x, teacher, None, summary, one, *DISTILLATION
            ),
            "sample": st.sample(x, top_k=1, seed=7).token,
            "filter_logits": st.filter_logits(x, temperature=2.0, top_k=2),
            "top_logprobs": tuple(st.top_logprobs(x, 2)),
        }


class HeadOperators(torch.nn.Module):
    def __init__(self, group):
        super().__init__()
        self.layer, self.teacher, self.group = torch.nn.Linear(3, 4), torch.nn.Linear(3, 4), group

    def forward(self, x, y, index):
        ops, (weight, bias) = torch.ops.softlane, self.layer.parameters()
        options = {"linear_bias": bias, "softcap": 5.0, "temperature": 2.0}

        def arguments(op, labels, config):
            return (
                x,
                weight,
                bias,
                labels,
                None,
                None,
                op,
                x.dtype,
                64,
                None,
                None,
                [True] * 3,
                *config,
            )

        scoring = arguments("token_logprobs_and_means", y, SCORES)
        _, statistics, entropy, _, means, vocabulary = ops.head_loss(*scoring)
        gathering = index, *arguments("gather_logprobs", index.amax(1), (-1, *SCORES[1:]))
        _, gathered, classes = ops.gather_logprobs(*gathering)
        return {
            "loss": st.linear_cross_entropy(x, weight, y, label_smoothing=0.25, **options),
            "token_logprobs": tuple(st.token_logprobs(x, y, linear_weight=weight, **options)),
            "means": means,
            "token_logprobs_backward": ops.head_loss_backward(
                vocabulary, statistics, entropy, x[:, 1], x[:, 2], *scoring
            ),
            "gather_logprobs": st.gather_logprobs(x, index, linear_weight=weight, **options),
            "gather_logprobs_backward": ops.gather_logprobs_backward(
                classes, gathered, x[:, 1:], *gathering
            ),
            "distillation": st.linear_distillation_loss(
                x, weight, x, self.teacher.weight, teacher_bias=self.teacher.bias, **options
            ),
            "sum_over_ranks": ops.sum_over_ranks(x, self.group),
        }


def export(module, inputs, path):
    program = torch.export.export(module, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the paths of whoever runs this.
    torch.export.save(program, path)


def trained(kind, **options):
    """Returns a layer and its optimizer after one step."""
    layer = sl.nn.Linear(3, 2)
    layer.load_state_dict({"weight": sl.ones(2, 3), "bias": sl.tensor([1.0, -9])})
    optimizer = kind(layer.parameters(), lr=0.25, **options)
    (layer(sl.tensor([[0, 1.5, -2]])) ** 2).sum().backward()
    optimizer.step()
    return layer, optimizer


def main(folder):
    layer, optimizer = trained(sl.optim.Adam)
    checkpoint = {
        "epoch": 3,
        "model": layer.state_dict(),
        "optimizer": optimizer.state_dict(),
        "history": [(0.5, None), {7: "seven", "best": sl.tensor([True, False])}],
    }
    sl.save(checkpoint, folder / "checkpoint.safetensors")
    kinds = {"SGD": {"momentum": 0.5}, "Adam": {}, "AdamW": {}}
    pairs = {name: trained(getattr(sl.optim, name), **options) for name, options in kinds.items()}
    scaler = sl.GradScaler("cpu", init_scale=32.0)
    (folder / "optimizers.pickle").write_bytes(pickle.dumps((pairs, scaler)))

    torch.manual_seed(0)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    x, y = torch.tensor([[0, 1.5, -2], [4, 0.25, 8]]), torch.tensor([2, 0])
    export(RowOperators(), (x, y, x.flip(0)), folder / "row_operators.pt2")
    heads = HeadOperators(dist.group.WORLD.group_name)
    export(heads, (x, y, torch.tensor([[3, 1], [0, -1]])), folder / "head_operators.pt2")
    schemas = (getattr(torch.ops.softlane, name).default._schema for name in torch.ops.softlane)
    (folder / "schemas.txt").write_text("".join(sorted(f"{schema}\n" for schema in schemas)))

    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=4, intermediate_size=4, num_hidden_layers=1, num_attention_heads=1
    )
    model = softlane.transformers.patch(transformers.LlamaForCausalLM(config), sampling=True)
    torch.save(model, folder / "sampling_model.pt")
    functions = {
        f"{module.__name__}:{name}": getattr(module, name)
        for module in (sl, sl.nn.functional, sl.special, st)
        for name in module.__all__
        if "<locals>" not in getattr(getattr(module, name), "__qualname__", "<locals>")
    }
    results = sl.sample([0.0, 9.0], top_k=1), sl.top_logprobs([0.0, 9.0], 1)
    (folder / "functions.pickle").write_bytes(pickle.dumps((functions, results)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
