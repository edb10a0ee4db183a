"""Writes one of each kind of stored data to the folder that is the argument.

version_1 was made by running this with commit ff91660 on the path, and must never be made again.
"""

import pickle
import sys
from pathlib import Path

import onnx.parser
import torch
import transformers

import softlane as sl
import softlane.onnx
import softlane.torch as slt
import softlane.transformers

MODEL = """
    <ir_version: 8, opset_import: ["": 13, "com.microsoft": 1]>
    g (float[2, 3] x, int64[2] y, float[2, 3] q, float one) => (
        float[2, 3] p, float[2, 3] log_p, float loss, float a, float b, float c, float d, float e,
        float[2, 3] log_prob, float[2, 3] sparse_grad, float[2, 3] dense_grad
    ) {
        p = Softmax(x)
        log_p = LogSoftmax(x)
        loss = SoftmaxCrossEntropyLoss(x, y)
        a, log_prob = SoftmaxCrossEntropyLoss(x, y)
        b = SparseSoftmaxCrossEntropy(x, y)
        c, sparse = SparseSoftmaxCrossEntropy(x, y)
        sparse_grad = SparseSoftmaxCrossEntropyGrad(one, sparse, y)
        d = com.microsoft.SoftmaxCrossEntropy(x, q)
        e, dense = com.microsoft.SoftmaxCrossEntropy(x, q)
        dense_grad = com.microsoft.SoftmaxCrossEntropyGrad(one, dense, q)
    }"""


class EveryOperator(torch.nn.Module):
    def forward(self, x, y):
        ops, options = torch.ops.softlane, (None, -100, "mean", 0.25)
        p = slt.softmax(x, 1)
        loss, statistics = ops.cross_entropy(x, y, *options, x.dtype)
        return (
            p,
            slt.log_softmax(x, 1),
            slt.logsumexp(x, 1),
            loss,
            ops.softmax_backward(x, p, [1], x.dtype, False),
            ops.cross_entropy_backward(torch.ones(()), statistics, x, y, *options),
        )


def main(folder):
    values = sl.tensor([[0, 1.5, -2], [4, 0.25, 8]])
    names = "float16", "bfloat16", "float32", "float64", "int64", "bool"
    tensors = {name: values.to(getattr(sl, name)) for name in names}
    sl.save(tensors, folder / "tensors.safetensors")
    nn = sl.nn
    network = nn.Sequential(nn.Linear(3, 2), nn.ReLU(), nn.Softmax(1), nn.LogSoftmax(1))
    network.load_state_dict({"0.weight": values, "0.bias": sl.tensor([1.0, -9])})
    loss = nn.CrossEntropyLoss(sl.tensor([1.0, 3]), label_smoothing=0.25)
    (folder / "tensors.pickle").write_bytes(pickle.dumps((tensors, network, loss)))

    torch.manual_seed(0)
    x, y = torch.tensor(values.tolist()), torch.tensor([2, 0])
    modules = (
        slt.Softmax(1),
        slt.LogSoftmax(0),
        slt.CrossEntropyLoss(label_smoothing=0.25),
        slt.LinearCrossEntropyLoss(3, 4, bias=True, temperature=2.0),
        slt.token_logprobs(x, y),
        slt.call_counts(),
    )
    torch.save(modules, folder / "modules.pt")
    program = torch.export.export(EveryOperator(), (x, y))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the paths of whoever runs this.
    torch.export.save(program, folder / "operators.pt2")
    schemas = (getattr(torch.ops.softlane, name).default._schema for name in torch.ops.softlane)
    (folder / "schemas.txt").write_text("".join(sorted(f"{schema}\n" for schema in schemas)))

    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=4, intermediate_size=4, num_hidden_layers=1, num_attention_heads=1
    )
    model = softlane.transformers.patch(transformers.LlamaForCausalLM(config))
    torch.save(model, folder / "patched_model.pt")
    onnx.save(softlane.onnx.convert(onnx.parser.parse_model(MODEL)), folder / "ops.onnx")
    functions = {
        f"{module.__name__}:{name}": getattr(module, name)
        for module in (sl, sl.nn.functional, sl.special, slt)
        for name in module.__all__
        if "<locals>" not in getattr(getattr(module, name), "__qualname__", "<locals>")
    }
    (folder / "functions.pickle").write_bytes(pickle.dumps(functions))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
