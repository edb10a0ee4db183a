"""What the contract suite's random rows leave out: special values, caps, and other batches."""

import numpy as np
import pytest
import textbook

import softlane as sl

# For a warp, a block, and a cluster or a row that is read in slices.
WIDTHS = [37, 3001, 70001]


def test_a_row_gets_the_same_token_in_any_batch_and_at_any_address(library):
    random = np.random.default_rng(0)
    x = (2 * random.standard_normal((5, 40001))).astype(np.float16)
    seeds = random.integers(1 << 62, size=5)

    def draw(rows):
        found = sl.sample(library.put(x[rows]), top_p=0.9, seed=library.put(seeds[rows]))
        return library.get(found.token).tolist()

    assert draw(slice(None)) == [draw([row])[0] for row in range(5)]


@pytest.mark.parametrize("classes", WIDTHS)
def test_greedy_takes_the_first_maximum_and_extreme_logits_are_sampled(library, classes):
    x = np.full((3, classes), -np.inf, np.float32)
    x[0, [classes // 2, -1]] = 5
    x[1, :] = np.finfo(np.float32).min
    x[1, -2] = np.finfo(np.float32).max
    x[2, -3:] = -1e30, -3e38, -2e30
    for options in ({"temperature": 0}, {"temperature": 1e-9, "top_p": 0.9, "top_k": 2}):
        token, logprob = map(library.get, sl.sample(library.put(x), seed=1, **options))
        assert token[1:].tolist() == [classes - 2, classes - 3]
        assert logprob[1:].tolist() == [0, 0]
        assert token[0] in ([classes // 2] if options["temperature"] == 0 else x[0].argsort()[-2:])


@pytest.mark.parametrize("classes", WIDTHS)
@pytest.mark.parametrize("select", [sl.sample, sl.filter_logits, lambda x: sl.top_logprobs(x, 3)])
def test_a_row_that_cannot_be_sampled_is_reported(library, classes, select):
    x = np.zeros((3, classes), np.float16)
    x[1, -1] = np.nan
    with pytest.raises(ValueError, match="row 1"):  # noqa: PT012
        select(library.put(x))
        sl.cuda.check_errors()


def _forward_kl(student, teacher):
    s, t = (textbook.softmax(x, 1) for x in (student, teacher))
    with np.errstate(all="ignore"):
        return np.where(t > 0, t * np.log(t / s), 0).sum(1), s - t


@pytest.mark.parametrize("classes", WIDTHS)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_forward_kl_of_special_rows(library, classes, dtype):
    random = np.random.default_rng(classes)
    student, teacher = random.standard_normal((2, 5, classes)).astype(dtype)
    student[0, -1], teacher[0, -1] = 30, 28  # Both are confident.
    student[1, 3], teacher[1, 3] = -np.inf, -60000
    student[2, 5] = -np.inf
    student[3], teacher[3] = 2e-4 * student[3], 100
    teacher[4, -1] = np.nan
    found = sl.distillation_loss_with_grad(*map(library.put, (student, teacher)), reduction="none")
    loss, grad = map(library.get, found)
    exact, slopes = _forward_kl(student.astype(np.longdouble), teacher.astype(np.longdouble))
    np.testing.assert_allclose(loss[:4], exact[:4], rtol=1e-4)
    np.testing.assert_allclose(grad[:4], slopes[:4], rtol=1e-3, atol=6e-8)
    assert np.isnan([loss[4], *grad[4]]).all()
    if dtype is np.float32:
        assert grad[0, -1] == pytest.approx(slopes[0, -1], rel=1e-4)


@pytest.mark.parametrize("classes", WIDTHS)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_forward_kl_under_caps(library, classes, dtype):
    student, teacher = (4 * np.random.default_rng(0).standard_normal((2, 2, classes))).astype(dtype)
    found = sl.distillation_loss_with_grad(
        *map(library.put, (student, teacher)), softcap=2.0, teacher_softcap=9.0, reduction="sum"
    )
    tangent = np.tanh(student.astype(float) / 2)
    exact, slopes = _forward_kl(2 * tangent, 9 * np.tanh(teacher.astype(float) / 9))
    assert library.get(found[0]) == pytest.approx(exact.sum(), rel=1e-5)
    np.testing.assert_allclose(library.get(found[1]), slopes * (1 - tangent**2), 1e-3, 6e-8)
