"""Draws small valid models, in which every value has one shape and one type."""

import random

import numpy as np
from onnx import AttributeProto, TensorProto, helper, numpy_helper

SHAPE = (2, 3, 4)
AXES = (0, 1, 2, -1, -2)
TYPES = (TensorProto.FLOAT, TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)


class Draw:
    """One model. Functions and the graph draw their names from one small set, so they collide."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.opset = self.random.choice([11, 12, 13, 13, 14, 17, 18, 21])
        self.element = self.random.choice(TYPES)
        self.dtype = helper.tensor_dtype_to_np_dtype(self.element)
        self.functions = []

    def model(self):
        for _ in range(self.random.randrange(4)):
            self.functions.append(self.function())
        only_calls = self.functions and self.random.random() < 0.15
        names = self.names()
        if only_calls:
            nodes = [self.call(["x"], "y", [])]
            outputs = ["y"]
        else:
            nodes, values = self.nodes(["x"], names, [], 2)
            outputs = list({values[-1]: None, self.random.choice(values[1:]): None})
        inputs = [self.typed("x"), helper.make_tensor_value_info("c", TensorProto.BOOL, [])]
        graph = helper.make_graph(nodes, "drawn", inputs, list(map(self.typed, outputs)))
        imports = [helper.make_opsetid("local", 1)]
        if not only_calls:
            imports.append(helper.make_opsetid("", self.opset))
        return helper.make_model(
            graph, opset_imports=imports, functions=self.functions, ir_version=10
        )

    def feeds(self, condition):
        x = np.random.default_rng(self.random.getrandbits(32)).normal(size=SHAPE)
        return {"x": x.astype(self.dtype), "c": np.array(condition)}

    def typed(self, name):
        return helper.make_tensor_value_info(name, self.element, SHAPE)

    def names(self):
        suffixes = self.random.sample(["", "__1", "__2", "_0"], 4)
        return (f"v{number}{suffix}" for number in range(1000) for suffix in suffixes)

    def function(self):
        attributes = self.random.sample(["a", "b", "axis"], self.random.randrange(4))
        with_default = [name for name in attributes if self.random.random() < 0.6]
        nodes, values = self.nodes(["x"], self.names(), attributes, 1)
        # A function may import another opset than the model, if its ops are the same in both.
        opset = self.opset + (self.opset in (14, 17) and self.random.random() < 0.3)
        is_overload = self.random.random() < 0.3
        return helper.make_function(
            "local",
            "F" if is_overload else f"F{len(self.functions)}",
            ["x", "c"],
            values[-1:],
            nodes,
            [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)],
            attributes=[name for name in attributes if name not in with_default],
            attribute_protos=[
                helper.make_attribute(name, self.random.choice(AXES)) for name in with_default
            ],
            overload=f"o{len(self.functions)}" if is_overload else None,
        )

    def set_axis(self, node, name, attributes):
        """Leaves an attribute out, gives it a value, or refers it to one of the function's."""
        way = self.random.choice(["absent", "value"] + ["reference"] * 3 * bool(attributes))
        if way == "value":
            node.attribute.append(helper.make_attribute(name, self.random.choice(AXES)))
        elif way == "reference":
            reference = self.random.choice(attributes)
            node.attribute.add(name=name, ref_attr_name=reference, type=AttributeProto.INT)
        return node

    def call(self, values, output, attributes):
        function = self.random.choice(self.functions)
        node = helper.make_node(
            function.name,
            [self.random.choice(values), "c"],
            [output],
            domain="local",
            overload=function.overload or None,
        )
        for name in [*function.attribute, *(value.name for value in function.attribute_proto)]:
            self.set_axis(node, name, attributes)
        return node

    def constant(self, name, array):
        return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))

    def subgraph(self, values, names, attributes, depth, is_loop=False):
        own = [next(names) for _ in range(3 * is_loop)]
        nodes, values = self.nodes(values + own[2:], names, attributes, depth - 1)
        inputs, outputs = [], [self.typed(values[-1])]
        if is_loop:
            count, going, again = *own[:2], next(names)
            nodes.append(helper.make_node("Identity", [going], [again]))
            inputs = [
                helper.make_tensor_value_info(count, TensorProto.INT64, []),
                helper.make_tensor_value_info(going, TensorProto.BOOL, []),
                self.typed(own[2]),
            ]
            outputs.insert(0, helper.make_tensor_value_info(again, TensorProto.BOOL, []))
        return helper.make_graph(nodes, next(names), inputs, outputs)

    def nodes(self, values, names, attributes, depth):
        """Returns some nodes, and `values` followed by their results."""
        nodes, values = [], list(values)
        kinds = ["Softmax", "Softmax", "LogSoftmax", "Add", "Tanh", "loss", "mask"]
        kinds += ["call"] * 4 * bool(self.functions) + ["If", "Loop"] * bool(depth)
        for _ in range(self.random.randint(1, 3)):
            kind, x, y = self.random.choice(kinds), values[-1], next(names)
            if kind == "call":
                nodes.append(self.call(values, y, attributes))
            elif kind == "Add":
                nodes.append(helper.make_node(kind, [x, self.random.choice(values)], [y]))
            elif kind == "Tanh" or (kind == "loss" and self.opset < 12):
                nodes.append(helper.make_node("Tanh", [x], [y]))
            elif kind == "If":
                then, other = (self.subgraph(values, names, attributes, depth) for _ in range(2))
                nodes.append(
                    helper.make_node(kind, ["c"], [y], then_branch=then, else_branch=other)
                )
            elif kind == "Loop":
                body, trips = self.subgraph(values, names, attributes, depth, True), next(names)
                nodes.append(self.constant(trips, np.array(2)))
                nodes.append(helper.make_node(kind, [trips, "", x], [y], body=body))
            elif kind == "loss":
                nodes += self.loss(x, y, names)
            else:
                if kind == "mask":
                    nodes += self.masked(x, x := next(names), next(names))
                node = helper.make_node(kind.replace("mask", "Softmax"), [x], [y])
                nodes.append(self.set_axis(node, "axis", attributes))
            values.append(y)
        return nodes, values

    def masked(self, x, y, mask):
        """In float16, the sum overflows wherever it is rounded to that type."""
        lowest = -65504 if self.element == TensorProto.FLOAT16 else -8
        array = np.full(SHAPE, lowest, self.dtype)
        return [self.constant(mask, array), helper.make_node("Add", [x, mask], [y])]

    def loss(self, x, y, names):
        labels, loss, log_prob = next(names), next(names), next(names)
        array = np.array([[self.random.randrange(3) for _ in range(4)] for _ in range(2)])
        outputs = [loss, log_prob][: self.random.randint(1, 2)]
        return [
            self.constant(labels, array),
            helper.make_node("SoftmaxCrossEntropyLoss", [x, labels], outputs),
            helper.make_node("Add", [self.random.choice([x, *outputs[1:]]), loss], [y]),
        ]
