// These shapes take hundreds of megabytes on a large card. So the inputs are one sample, broadcast
// along dim 0, and the reference has only that sample to work out.
#include "support/full_card.h"

#include "cuda/devices.h"
#include "softlane/cuda.h"
#include "support/plan_shapes.h"

namespace softlane::test {
namespace {

Dims with_samples(Dims shape, std::int64_t samples) {
  shape[0] = samples;
  return shape;
}

/// A result for many samples, which stays on the device.
class Result {
 public:
  Result(DType dtype, const Dims& shape, Device device)
      : sample_(dtype, with_samples(shape, 1), {}, {}, device),
        sample_bytes_(sample_.view().numel() * size_of(dtype)),
        memory_(sample_bytes_ * shape[0], {device.index}),
        view_(memory_.data(), dtype, shape, {}, device) {}

  const MutableView& view() const { return view_; }

  Values values_of(std::int64_t sample) const {
    cuda::copy(sample_.view().data(), memory_.stream(), memory_.data() + sample * sample_bytes_,
               memory_.stream(), sample_bytes_);
    return sample_.values();
  }

 private:
  Array sample_;
  std::size_t sample_bytes_;
  cuda::Buffer memory_;
  MutableView view_;
};

void check_samples(const Case& c, std::int64_t samples, Device device) {
  const auto repeated = [&](const Array& array) {
    const MutableView& one = array.view();
    return View(one.data(), one.dtype(), with_samples(one.shape(), samples),
                with_samples(one.strides(), 0), device);
  };
  Inputs in = make_inputs(c);
  const bool has_labels = c.op == Op::kIndexLoss;
  const Array first(c.dtype, c.shape, {.at_start = true}, in.first, device);
  const Array second(has_labels ? DType::kInt64 : c.dtype,
                     has_labels ? batch_shape(c.shape) : c.shape, {.at_start = true}, in.second,
                     device);
  in.first = first.values();
  if (!has_labels && !in.second.empty()) in.second = second.values();
  const View x = repeated(first);
  const View y = repeated(second);
  const Result elements(c.dtype, x.shape(), device);
  const Result rows(c.dtype, batch_shape(x.shape()), device);

  const ops::LossOptions options{.reduction = c.loss.reduction,
                                 .label_smoothing = c.loss.smoothing};
  if (is_loss(c.op) && c.loss.form == Form::kFused) {
    ops::cross_entropy_with_grad(x, y, {}, rows.view(), elements.view(), options);
  } else if (is_loss(c.op)) {
    Dims pairs = batch_shape(x.shape());
    pairs.push_back(2);
    const Result saved(c.dtype == DType::kFloat64 ? c.dtype : DType::kFloat32, pairs, device);
    ops::cross_entropy_forward(x, y, rows.view(), saved.view(), options);
    ops::cross_entropy_backward(x, y, saved.view(), {}, elements.view(), options);
  } else if (is_backward(c.op)) {
    (c.op == Op::kSoftmaxBackward ? ops::softmax_backward : ops::log_softmax_backward)(
        x, y, elements.view(), 1, {});
  } else if (c.op == Op::kLogSumExp) {
    ops::logsumexp(x, rows.view(), 1);
  } else {
    (c.op == Op::kSoftmax ? ops::softmax : ops::log_softmax)(x, elements.view(), 1, {});
  }
  for (const std::int64_t sample : {std::int64_t{0}, samples - 1}) {
    expect_results(c, in, {elements.values_of(sample), rows.values_of(sample)});
  }
}

}  // namespace

void holds_with_the_card_full(const Case& base) {
  // The test runtime's last card is the quicker to fill.
  const Device device{DeviceType::kCuda, cuda::device_count() - 1};
  auto turn = static_cast<unsigned>(base.dtype);
  for (const Dims& shape : shapes_that_fill(cuda::runtime().limits(device.index), base.dtype)) {
    Case c = base;
    c.shape = with_samples(shape, 1);
    c.device = device.index;
    c.loss.form = ++turn % 2 == 0 ? Form::kFused : Form::kForwardThenBackward;
    check_samples(c, shape[0], device);
  }
}

}  // namespace softlane::test
