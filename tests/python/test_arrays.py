"""What the functions take, and what kind of thing they give back."""

import sys

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import softlane as sl
from softlane import special

LOGITS = np.log(np.array([[1.0, 3.0], [4.0, 1.0]]))
SOFTMAX = np.array([[0.25, 0.75], [0.8, 0.2]])


def unaligned(values):
    array = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def field_of_records(values):
    records = np.zeros(values.shape, [("flag", "u1"), ("value", values.dtype)])
    records["value"] = values
    return records["value"]


def swapped(values):
    return values.astype(values.dtype.newbyteorder())


class Subclass(np.ndarray):
    pass


def subclass(values):
    return values.copy().view(Subclass)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def read_only(values):
    return np.broadcast_to(values, values.shape)


@pytest.mark.parametrize(
    "wrap",
    [
        np.ndarray.tolist,
        unaligned,
        field_of_records,
        swapped,
        subclass,
        read_only,
        memoryview,
        OnlyDLPack,
    ],
)
def test_any_array_like_is_read(wrap):
    assert_allclose(sl.softmax(wrap(LOGITS)), SOFTMAX, strict=True)
    loss = sl.cross_entropy(wrap(LOGITS), wrap(np.array([1, 0])), wrap(np.array([2, 1])))
    assert_allclose(loss, -(np.log(0.75) + 2 * np.log(0.8)) / 3)


@pytest.mark.parametrize("wrap", [np.copy, unaligned, field_of_records, swapped, subclass])
def test_out_is_written_and_returned(wrap):
    x = wrap(LOGITS)
    assert sl.softmax(x, out=x) is x
    assert_allclose(x, SOFTMAX)
    x = wrap(LOGITS)
    assert sl.cross_entropy_with_grad(x, [1, 0], reduction="sum", out=x)[1] is x
    assert_allclose(x, SOFTMAX - [[0, 1], [1, 0]])


def test_out_is_never_a_copy_that_its_library_made():
    class PrefersToCopy(OnlyDLPack):
        def __init__(self, array):
            super().__init__(array)
            self.__dlpack__ = lambda copy=None, **rest: array.__dlpack__(
                copy=copy is not False, **rest
            )

    out = np.zeros(2)
    sl.softmax([1.0, 1.0], out=PrefersToCopy(out))
    assert out.tolist() == [0.5, 0.5]


def test_out_may_interleave_with_the_input():
    both = np.zeros((2, 4))
    both[:, ::2] = LOGITS
    sl.softmax(both[:, ::2], out=both[:, 1::2])
    assert_allclose(both[:, 1::2], SOFTMAX)
    assert_array_equal(both[:, ::2], LOGITS)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64])
def test_integers_and_booleans_count_as_float64(dtype):
    assert_allclose(
        sl.softmax(np.array([0, 1], dtype)), np.array([1, np.e]) / (1 + np.e), strict=True
    )


@pytest.mark.parametrize("dtype", [np.float16, "float32", float, ml_dtypes.bfloat16, "bfloat16"])
def test_dtype_chooses_the_result(dtype):
    result = sl.softmax(LOGITS.astype(np.float32), dtype=dtype)
    assert result.dtype == np.dtype(dtype)
    assert_allclose(result.astype(float), SOFTMAX, rtol=2**-8)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (0, 2, 1)])
@pytest.mark.parametrize("side", [3, 40])
def test_the_result_keeps_the_order_of_dims(order, side):
    x = np.zeros((side, side + 1, side + 2), np.float32).transpose(order)
    result = sl.softmax(x, 1)
    assert result.strides == x.strides
    assert result.flags.writeable


def test_reductions_to_nothing_are_scalars():
    assert type(sl.logsumexp(LOGITS, (0, 1))) is np.float64
    assert type(sl.cross_entropy(LOGITS.astype(np.float32), [0, 1])) is np.float32


def test_live_results_never_share_memory():
    x = np.zeros((300, 100), np.float32)
    view = sl.softmax(x)[5:]
    others = [sl.log_softmax(x) for _ in range(50)]
    assert_allclose(view, 0.01)
    assert len({other.ctypes.data for other in others}) == len(others)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_tensors_give_tensors(torch, dtype):
    dtype = getattr(torch, dtype)
    x = torch.tensor(LOGITS.T.copy(), dtype=dtype).T
    torch.testing.assert_close(sl.softmax(x), x.double().softmax(-1).to(dtype))
    assert sl.softmax(x).stride() == x.stride()
    labels = torch.tensor([1, 0])
    expected = torch.nn.functional.cross_entropy(x.double(), labels).float()
    torch.testing.assert_close(sl.cross_entropy(x, labels, dtype=torch.float32), expected)


def test_integer_and_empty_tensors_give_tensors(torch):
    torch.testing.assert_close(sl.softmax(torch.tensor([3, 3])), torch.full((2,), 0.5).double())
    assert sl.softmax(torch.zeros(0, 3)).shape == torch.Size([0, 3])


def test_parameters_are_read_only_when_autograd_is_off(torch):
    x = torch.nn.Parameter(torch.tensor(LOGITS))
    with pytest.raises(TypeError, match=r"softmax: x requires a gradient.*x\.detach\(\)"):
        sl.softmax(x)
    with torch.no_grad():
        assert_allclose(sl.softmax(x).numpy(), SOFTMAX)


def test_autograd_notices_a_tensor_overwritten_as_out(torch):
    x, leaf = torch.tensor(LOGITS), torch.ones(2, 2, requires_grad=True)
    product = (x * leaf).sum()
    assert sl.softmax(x, out=x) is x
    assert_allclose(x.numpy(), SOFTMAX)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax_arrays_give_jax_arrays(jnp, dtype):
    x = jnp.asarray(LOGITS, dtype)
    result = sl.softmax(x)
    assert (type(result), result.dtype) == (type(x), x.dtype)
    assert_allclose(np.asarray(result, float), SOFTMAX, rtol=2**-7)
    assert_allclose(float(sl.cross_entropy(x, jnp.asarray([1, 0]))), -np.log(0.6) / 2, rtol=2**-6)
    with pytest.raises(ValueError, match="out is a JAX array"):
        sl.softmax(x, out=x)


@pytest.mark.parametrize("transform", ["jit", "grad", "vmap"])
@pytest.mark.parametrize(
    "function",
    [
        sl.logsumexp,
        special.softmax,
        lambda x: special.logsumexp([1.0, 2], b=x),
        lambda x: sl.cross_entropy(np.zeros(2), x),
        sl.tensor,
    ],
)
def test_a_traced_jax_array_is_refused_by_name(jnp, transform, function):
    with pytest.raises(TypeError, match="only eager JAX arrays work"):
        getattr(sys.modules["jax"], transform)(function)(jnp.ones(2))


@pytest.mark.usefixtures("jnp")
def test_jax_arrays_on_a_second_device_or_on_several(run_python):
    code = """
        import jax, numpy as np, softlane as sl
        from softlane import special
        jax.config.update("jax_num_cpu_devices", 2)
        cpus, x = jax.devices("cpu"), np.zeros((2, 4), np.float32)
        second = jax.device_put(x, cpus[1])
        results = sl.softmax(second), *sl.cross_entropy_with_grad(second, [0, 1])
        print([result.device.id for result in results])
        mesh = jax.sharding.Mesh(cpus, "rows")
        by_rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))
        split = jax.device_put(x, by_rows)
        print(np.unique(special.softmax(split)), np.unique(sl.softmax(split)), end=" ")
        print(sl.tensor(split).shape[0])
    """
    assert run_python(code) == "[1, 1, 1]\n[0.125] [0.25] 2"
