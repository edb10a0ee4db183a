"""Random programs that run in softlane and in PyTorch, step by step."""

import operator
import random

import numpy as np

import softlane as sl

DTYPES = ["float32"] * 5 + ["float64"] * 2 + ["int64"] * 2 + ["bool", "float16", "bfloat16"]
BINARY = ["add", "sub", "mul", "truediv", "eq", "ne", "lt", "le", "gt", "ge"]


class Draw(random.Random):
    """Draws steps. Each is a Python expression in `lib`, `device`, `op` and the list `t`."""

    def shape(self):
        return tuple(self.choice([1, 2, 2, 3, 3, 3, 6, 0 if self.random() < 0.1 else 3])
                     for _ in range(self.choice([0, 1, 1, 2, 2, 2, 3])))  # fmt: skip

    def number(self):
        return self.choice([2, -3, 0, 1, 0.5, -1.25, 2.0, True])

    def dim(self, x, more=0):
        rank = max(x.ndim + more, 1)
        return self.randrange(-rank, rank) if self.random() < 0.97 else rank

    def dims(self, x):
        return self.dim(x) if self.random() < 0.7 else (self.dim(x), self.dim(x))

    def new(self, shape=None, dtype=None):
        shape = self.shape() if shape is None else tuple(shape)
        dtype = dtype or self.choice(DTYPES)
        # Multiples of 1/8 keep most arithmetic exact, and make ties likely.
        values = np.reshape([self.randint(-16, 16) / 8 for _ in range(int(np.prod(shape)))], shape)
        values = {"bool": values > 0, "int64": (values * 2).astype(int)}.get(dtype, values)
        tracked = "float" in dtype and self.random() < 0.6
        data = f"np.reshape({values.ravel().tolist()}, {shape})"
        return f"lib.tensor({data}, dtype=lib.{dtype}, device=device, requires_grad={tracked})"

    def partner(self, pool, x):
        luck = self.random()
        if luck < 0.25:
            return repr(self.number())
        if luck < 0.55:
            return f"t[{self.randrange(len(pool))}]"
        return self.new([s if self.random() < 0.8 else 1 for s in x.shape[self.randint(0, 1) :]])

    def index(self, x):
        parts = []
        for size in x.shape[: self.randint(0, x.ndim)]:
            position = lambda size=size: self.randint(-size, max(size - 1, 0))  # noqa: E731
            # No position twice: PyTorch leaves open which value an assignment then keeps.
            picked = self.sample(range(size), min(size, 2))
            parts.append(self.choice([
                f"{position()}", ":", f"{position()}:", f":{position()}", "::2", "None, :",
                f"lib.tensor({picked}, dtype=lib.int64, device=device)", f"{picked}",
                f"lib.tensor({[self.random() < 0.6 for _ in range(size)]}, dtype=lib.bool)",
            ]))  # fmt: skip
        return ", ".join([*parts, "..."] if self.random() < 0.3 or not parts else parts) + ","

    def further_step(self, pool, x, name):
        """Functions, choices, joins, the other losses, and tensors that are made like another."""
        dtype, dim, keep = str(x.dtype).partition(".")[2], self.dim(x), self.random() < 0.5
        mask, twin = self.new(x.shape[self.randint(0, 1) :], "bool"), self.new(x.shape, dtype)
        size = max(x.shape[dim], 1) if -x.ndim <= dim < x.ndim else 1
        places = f"(np.arange({x.numel()}).reshape({tuple(x.shape)}) * 5 % {size})"
        classes = max(x.shape[min(x.ndim - 1, 1)], 1) if x.ndim else 1
        batch = tuple(x.shape[:1] + x.shape[2:]) if x.ndim > 1 else ()
        labels = f"lib.tensor(np.arange({int(np.prod(batch))}).reshape({batch}) % {classes})"
        reduction = f"reduction={self.choice(['none', 'sum', 'mean'])!r}"
        # PyTorch leaves the order of equals open, so they are told apart.
        apart = f"lib.arange({x.numel()}, device=device).double().reshape({tuple(x.shape)}) / 4096"
        chance = self.choice(["0.0", "1.0", "0.5, False"])
        function = self.choice(["sqrt", "abs", "round", "sigmoid", "tanh"])
        return self.choice([
            *3 * [f"{name}.{function}()" if dtype != "bool" else f"{name}.sqrt()"],
            f"{name}.double() ** {self.choice([2, 3, 0.5, -1, 0, 1, twin + '.double()'])}",
            f"lib.pow({self.choice([2, 0.5])}, {name}.float())",
            f"{name}.long().clamp(-5, 5).pow({self.randint(0, 3)})",
            f"{name}.clamp({self.choice(['-0.3', '-0.3, 0.7', 'max=0.7', '0.7, -0.3'])})",
            f"{name}.double().std({self.dims(x)}, keepdim={keep}, correction=0)",
            f"{name}.eq({self.partner(pool, x)})",
            f"op.{self.choice(['and_', 'or_'])}({name}, {self.choice([mask, twin, 'True'])})",
            f"~{name}",
            f"lib.where({mask}, {name}, {self.partner(pool, x)})",
            f"{name}.masked_fill({mask}, {self.number()})",
            f"{name}.gather({dim}, lib.tensor({places}).to(device))" if x.numel() else twin,
            f"lib.tensor({name}.allclose({self.choice([name, twin])}, atol=1.3), device=device)",
            f"({name}.double().clamp(-9, 9) + {apart}).topk(1, {dim}, {keep})[0]",
            f"({twin}.double() + {apart}).topk({self.randint(1, 3)}, {dim}, {keep})[1]"
            if x.ndim else twin,
            f"lib.{self.choice(['cat', 'stack'])}([{name}, {self.new(x.shape)}], {dim})"
            if x.numel() else twin,
            f"{name}.flatten({self.dim(x)}, {self.dim(x)})",
            f"{name}.mm({self.new((x.shape[-1] if x.ndim else 1, 2), dtype)})",
            f"{name}.type(lib.{self.choice(DTYPES)})",
            f"lib.{self.choice(['zeros_like', 'ones_like'])}({name}.contiguous())",
            f"lib.{self.choice(['rand_like', 'randn_like'])}({name}.double().contiguous()) < 99",
            f"lib.eye({size}, 3, device=device) * lib.linspace(-1, 2, 3, device=device)",
            f"lib.randperm({size}, device=device).topk({size})[0]",
            f"lib.multinomial(lib.eye({size}, device=device), {size}, True)",
            f"lib.nn.functional.one_hot({labels}.to(device), {classes})",
            f"lib.nn.functional.nll_loss({name}.float(), {labels}.to(device), {reduction})"
            if x.numel() else twin,
            f"lib.nn.functional.mse_loss({name}.double(), {twin}.double(), {reduction})",
            f"lib.nn.functional.dropout({name}.double(), {chance})",
        ])  # fmt: skip

    def step(self, pool):
        i = self.randrange(len(pool)) if self.random() < 0.5 else len(pool) - 1
        x, name, keep = pool[i], f"t[{i}]", self.random() < 0.5
        dtype = str(x.dtype).partition(".")[2]
        order = self.sample(range(x.ndim), x.ndim)
        shape = self.choice([(-1,), (2, -1), (-1, 3), (1, -1, 1), tuple(x.shape[::-1])])
        inner = x.shape[-1] if x.ndim else 1
        right = self.choice([(inner,), (inner, 2), (2, inner, 3), (1, inner, 1), (4, 2)])
        classes = max(x.shape[min(x.ndim - 1, 1)], 1) if x.ndim else 1
        batch = tuple(x.shape[:1] + x.shape[2:]) if x.ndim > 1 else ()
        labels = (
            f"lib.tensor(np.arange({int(np.prod(batch))}).reshape({batch}) % {classes}).to(device)"
        )
        probabilities = self.new(x.shape, dtype if "float" in dtype else "float32") + ".softmax(0)"
        extreme = f"{self.choice(['max', 'min'])}({self.dim(x)}, {keep})[{self.randint(0, 1)}]"
        squeezes = ["squeeze()", f"squeeze({self.dim(x)})", f"unsqueeze({self.dim(x, 1)})"]
        update = self.choice(["add_", "sub_", "mul_", "div_", "copy_"])
        value = self.choice([repr(self.number()), self.new((), dtype)])
        return self.choice([
            self.new,
            *9 * [lambda: self.further_step(pool, x, name)],
            *4 * [lambda: f"op.{self.choice(BINARY)}({name}, {self.partner(pool, x)})"],
            lambda: f"op.{self.choice(BINARY[:4])}({self.number()}, {name})",
            lambda: f"lib.add({name}, {self.partner(pool, x)}, alpha={self.choice([2, -1, 0.5])})",
            lambda: self.choice([f"-{name}", f"{name}.exp()", f"{name}.log()", f"{name}.relu()"]),
            lambda: f"{name}.{self.choice(['sum', 'mean', 'max', 'min', 'argmax'])}()",
            lambda: f"{name}.{self.choice(['sum', 'mean', 'logsumexp'])}({self.dims(x)}, {keep})",
            lambda: f"{name}.{extreme}",
            lambda: f"{name}.argmax({self.dim(x)}, keepdim={keep})",
            lambda: f"{name}.{self.choice(['softmax', 'log_softmax'])}({self.dim(x)})",
            lambda: f"lib.nn.functional.cross_entropy({name}, "
                    f"{self.choice([labels, probabilities])}, "
                    f"reduction={self.choice(['none', 'sum', 'mean'])!r})",
            lambda: f"{name} @ {self.new(right, dtype if self.random() < 0.9 else None)}",
            lambda: f"{name}.{self.choice(['view', 'reshape'])}({shape})",
            lambda: f"{name}.permute({order})",
            lambda: f"{name}.transpose({self.dim(x)}, {self.dim(x)})",
            lambda: f"{name}.{self.choice(squeezes)}",
            lambda: f"{name}.{self.choice(['contiguous', 'clone', 'clone', 'detach'])}()",
            lambda: f"{name}.to(lib.{self.choice(DTYPES)})",
            *3 * [lambda: f"{name}[{self.index(x)}]"],
            *3 * [lambda: f"{name}.{update}({self.partner(pool, x)})"],
            lambda: self.choice([f"{name}.zero_()", f"{name}.fill_({self.number()})"]),
            lambda: f"put({name}, np.s_[{self.index(x)}], {value})",
        ])()  # fmt: skip


def put(x, index, value):
    x[index] = value
    return x


def evaluate(step, lib, device, pool):
    """Returns the step's result, or the error that it raised."""
    names = {"lib": lib, "device": device, "t": pool, "op": operator, "np": np, "put": put}
    try:
        result = eval(step, names)
        sl.cuda.check_errors()
        return result
    except (IndexError, RuntimeError, TypeError, ValueError, ZeroDivisionError) as error:
        return error
