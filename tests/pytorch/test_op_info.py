"""PyTorch's own samples and error inputs, read from the installed package."""

import contextlib
import importlib
import sys
import types
import unittest

import pytest

NAMES = ["softmax", "log_softmax", "logsumexp", "cross_entropy"]
EPSILON = {"float64": 1e-13, "float32": 2e-6, "float16": 2e-3, "bfloat16": 1.6e-2}


@pytest.fixture(scope="session")
def op_infos(torch):
    # PyTorch's test package imports this one for a base class, which the samples do not use.
    expecttest = types.ModuleType("expecttest")
    expecttest.TestCase = unittest.TestCase
    sys.modules.setdefault("expecttest", expecttest)
    # The import would otherwise forbid every later change of a global flag.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)
        database = importlib.import_module(
            "torch.testing._internal.common_methods_invocations"
        ).op_db
    return lambda name: [op for op in database if op.name in (name, f"nn.functional.{name}")]


def with_doubles(torch, sample):
    def widened(x):
        if isinstance(x, torch.Tensor):
            return (
                x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
            )
        return x

    return (
        widened(sample.input),
        [*map(widened, sample.args)],
        {k: widened(v) for k, v in sample.kwargs.items()},
    )


@pytest.mark.parametrize("how", ["functions", "enable"])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_the_samples_give_pytorchs_results_and_gradients(torch, st, op_infos, place, name, how):
    checked = 0
    for op in op_infos(name):
        function = getattr(st, name) if how == "functions" else op.op
        for dtype in sorted(op.supported_dtypes(place), key=str):
            tracked = dtype.is_floating_point
            for sample in op.sample_inputs(place, dtype, requires_grad=tracked):
                usual = op.op(sample.input, *sample.args, **sample.kwargs)
                x, arguments, options = with_doubles(torch, sample)
                exact = op.op(x, *arguments, **options)
                upstream = torch.randn_like(usual)
                with (
                    st.enable(cuda=place == "cuda") if how == "enable" else contextlib.nullcontext()
                ):
                    got = function(sample.input, *sample.args, **sample.kwargs)
                    pairs = [(got, exact)]
                    own_grad = torch.autograd.grad(got, sample.input, upstream) if tracked else ()
                if tracked:
                    pairs += zip(
                        own_grad,
                        torch.autograd.grad(exact, x, upstream.to(exact.dtype)),
                        strict=True,
                    )
                assert (got.dtype, got.shape) == (usual.dtype, usual.shape), sample
                epsilon = EPSILON.get(str(dtype).removeprefix("torch."), 2e-6)
                for own, wanted in pairs:
                    scale = float(wanted.abs().nan_to_num(0, 0).max()) if wanted.numel() else 0
                    torch.testing.assert_close(
                        own.to(wanted.dtype),
                        wanted,
                        rtol=epsilon,
                        atol=epsilon * max(scale, 1),
                        equal_nan=True,
                    )
                checked += 1
    assert checked >= 20


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_the_samples_pass_gradcheck_and_gradgradcheck(torch, st, op_infos, place, name):
    for op in op_infos(name):
        for sample in op.sample_inputs(place, torch.float64, requires_grad=True):
            dense = [
                x for x in sample.args if isinstance(x, torch.Tensor) and x.is_floating_point()
            ]
            inputs = [sample.input, *(x.requires_grad_() for x in dense)]

            def function(x, *target, sample=sample):
                return getattr(st, name)(x, *(target or sample.args), **sample.kwargs)

            if sample.input.numel() == 0 or not function(*inputs).isfinite().all():
                continue
            options = {"fast_mode": True, "check_batched_grad": True}
            assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **options)
            assert torch.autograd.gradgradcheck(
                function, inputs, check_fwd_over_rev=True, **options
            )


@pytest.mark.slow
def test_the_error_inputs_raise_what_pytorch_raises(torch, st, op_infos, place):
    from torch.testing._internal.common_modules import module_db  # noqa: PLC0415

    raised = 0
    for name in NAMES:
        for op in op_infos(name):
            for case in op.error_inputs(place) if op.error_inputs_func else ():
                sample = case.sample_input
                with pytest.raises(case.error_type, match=case.error_regex):
                    getattr(st, name)(sample.input, *sample.args, **sample.kwargs)
                raised += 1
    # The modules' samples stand in where this release has no error inputs for the four.
    for info in module_db:
        if info.module_cls.__name__ in ("Softmax", "LogSoftmax", "CrossEntropyLoss"):
            for case in info.module_inputs_func(info, place, torch.float64, False, training=False):
                make, call = case.constructor_input, case.forward_input
                own, theirs = (
                    kind(*make.args, **make.kwargs)(*call.args, **call.kwargs)
                    for kind in (getattr(st, info.module_cls.__name__), info.module_cls)
                )
                torch.testing.assert_close(own, theirs, equal_nan=True)
                raised += 1
    assert raised > 20


@pytest.mark.slow
def test_the_samples_of_linear_cross_entropy(torch, st, op_infos, place):
    checked = 0
    for op in op_infos("linear_cross_entropy"):
        for name in ("float32", "float64", "bfloat16"):
            for sample in op.sample_inputs(place, getattr(torch, name), requires_grad=True):
                x, arguments, options = with_doubles(torch, sample)
                exact = op.op(x, *arguments, **options | {"options": None})
                found = st.linear_cross_entropy(sample.input, *sample.args, **sample.kwargs)
                own = torch.autograd.grad(found.sum(), [sample.input, sample.args[0]])
                theirs = torch.autograd.grad(exact.sum(), [x, arguments[0]])
                for got, wanted in zip([found, *own], [exact, *theirs], strict=True):
                    size = float(wanted.detach().nan_to_num().abs().max()) if wanted.numel() else 0
                    margin = 30 * EPSILON[name] * max(size, 1) / (10 if name == "bfloat16" else 1)
                    torch.testing.assert_close(
                        got.double(), wanted, rtol=0, atol=margin, equal_nan=True
                    )
                checked += 1
    assert checked > 100 or not hasattr(torch.nn.functional, "linear_cross_entropy")
