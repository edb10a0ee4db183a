"""Tensors to and from other libraries, files and devices."""

import ctypes
import pickle

import ml_dtypes
import numpy as np
import pytest
import safetensors

import softlane as sl

NAMES = ["float16", "bfloat16", "float32", "float64", "int64", "bool"]


@pytest.mark.parametrize("name", NAMES)
def test_memory_is_shared_with_numpy_and_pytorch(torch, name):
    array = np.zeros((2, 3), getattr(ml_dtypes, name, name))
    x = sl.from_numpy(array[:, ::-1])
    x[0, 0] = 1
    x.numpy()[1, 0] = 1
    assert (array[:, 2].tolist(), x.numpy().dtype) == ([1, 1], array.dtype)

    theirs = torch.zeros(2, 3, dtype=getattr(torch, name))
    torch.from_dlpack(sl.from_dlpack(theirs.T)[1]).fill_(1)
    assert theirs.tolist() == [[0, 1, 0]] * 2


def test_a_read_only_array_stays_unchanged(jnp):
    for array in (np.broadcast_to(np.ones(1), 2), jnp.ones(2)):
        x = sl.from_dlpack(array)
        with pytest.raises(ValueError, match="read-only"):
            x.zero_()
        assert (x + 1).tolist() == [2, 2]
        assert not x.numpy().flags.writeable


def test_the_array_functions_give_tensors(device):
    x = sl.zeros(1, 4, device=device, requires_grad=True)
    sl.cross_entropy(x, [1]).backward()
    loss, grad = sl.cross_entropy_with_grad(x.detach(), sl.tensor([1], device=device))
    assert (type(loss), str(grad.device)) == (sl.Tensor, device)
    assert grad.tolist() == x.grad.tolist() == [[0.25, -0.75, 0.25, 0.25]]
    with pytest.raises(TypeError, match="not seen by autograd"):
        sl.softmax_backward(x, x)


@pytest.mark.parametrize("name", NAMES)
def test_pickles_and_files_keep_every_value(torch, device, name, tmp_path):
    x = (sl.arange(-6, 6, device=device).view(3, 4).T / 3).to(getattr(sl, name))
    sl.save({"x": x, "empty": x[:0], "one": x[0, 0]}, tmp_path / "x.safetensors")
    loaded = sl.load(tmp_path / "x.safetensors", device)
    for again in (pickle.loads(pickle.dumps(x)), loaded["x"]):
        assert (again.tolist(), again.dtype, again.device) == (x.tolist(), x.dtype, x.device)
    assert (loaded["empty"].shape, loaded["one"].item()) == ((0, 3), x[0, 0].item())
    with safetensors.safe_open(tmp_path / "x.safetensors", "pt") as file:
        assert file.get_tensor("x").tolist() == x.tolist()
        assert file.get_tensor("x").dtype == getattr(torch, name)


def test_a_pickle_of_the_first_release_opens():
    stored = (
        b"csoftlane._tensor\nrebuild\n(csoftlane.nn\nParameter\nC\x04\x80\x3f\x00\xc0(I2\nt"
        b"Vbfloat16\nVcpu\nI01\ntR."
    )
    x = pickle.loads(stored)
    assert (type(x), x.dtype, x.tolist(), x.requires_grad) == (
        sl.nn.Parameter,
        sl.bfloat16,
        [1, -2],
        True,
    )


def test_dlpack_copies_to_the_cpu_on_request_and_says_so(device):
    x = sl.tensor([1.0, 2.0], device=device)
    copy = np.from_dlpack(x, device="cpu", copy=True)
    copy[0] = 3
    assert (copy.tolist(), x.tolist()) == ([3, 2], [1, 2])

    contents = ctypes.PYFUNCTYPE(
        ctypes.POINTER(ctypes.c_uint64), ctypes.py_object, ctypes.c_char_p
    )(("PyCapsule_GetPointer", ctypes.pythonapi))
    for wanted, flags in ((True, 2), (None, 0)):
        capsule = x.__dlpack__(max_version=(1, 0), copy=wanted)
        assert contents(capsule, b"dltensor_versioned")[3] == flags
