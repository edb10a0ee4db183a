// DecodingHead on Python arrays, and on PyTorch's tensors. The typed, documented signatures are in
// softlane/_decoding.py and softlane/torch/decoding.py.
#include "arguments.h"
#include "softlane/decoding.h"
#include "torch_tensors.h"

namespace softlane::python {
namespace {

using nb::handle;
using ops::DecodingHead;

constexpr std::string_view kHeadName = "DecodingHead";

ops::DecodingOptions read_decoding_options(handle scale, handle softcap) {
  ops::DecodingOptions options{.scale = read_scale(kHeadName, scale)};
  if (!softcap.is_none()) options.softcap = read_option(kHeadName, "softcap", softcap);
  return options;
}

/// A head's functions on any arrays, which allocate their results.
struct OnArrays {
  static DecodingHead make(handle weight, handle bias, handle scale, handle softcap) {
    Call call(kHeadName);
    const Array weights(call, "weight", weight);
    Borrower borrow(call);
    const auto biases = bias.is_none() ? std::nullopt : std::optional(borrow("bias", bias, false));
    const ops::DecodingOptions options = read_decoding_options(scale, softcap);
    std::optional<DecodingHead> head;
    call.run(weights.view(), [&](const Context& context) {
      head.emplace(weights.view(), biases, options, context);
    });
    return std::move(head).value();
  }

  static nb::object logits(const DecodingHead& head, handle hidden) {
    Call call("logits");
    const Array input(call, "hidden", hidden);
    const View layout = head.layout_of_logits(call.op(), input.view());
    Array out(call, input, layout.dtype(), layout.shape());
    call.run(layout,
             [&](const Context& context) { head.logits(input.view(), out.view(), context); });
    return out.result();
  }

  static nb::object top_logits(const DecodingHead& head, handle hidden, handle k) {
    Call call("top_logits");
    const Array input(call, "hidden", hidden);
    const View layout = head.layout_of_logits(call.op(), input.view());
    const Dims shape = ops::selection_shape(layout, read_integer(call.op(), "k", k), call.op());
    Array values(call, input, layout.dtype(), shape);
    Array indices(call, input, DType::kInt64, shape);
    call.run(layout, [&](const Context& context) {
      head.top_logits(input.view(), values.view(), indices.view(), context);
    });
    return nb::make_tuple(values.result(), indices.result());
  }

  static nb::object sample(const DecodingHead& head, handle hidden, handle filters, handle seed,
                           handle offset) {
    Call call("sample");
    const Array input(call, "hidden", hidden);
    Borrower borrow(call);
    const ops::Filters options = read_filters(call.op(), filters, borrow);
    const ops::Randomness randomness = read_randomness(seed, offset, borrow);
    const View layout = head.layout_of_logits(call.op(), input.view());
    const Dims shape = ops::selection_shape(layout);
    Array token(call, input, DType::kInt64, shape);
    Array logprob(call, input, layout.dtype(), shape);
    call.run(layout, [&](const Context& context) {
      head.sample(input.view(), token.view(), logprob.view(), options, randomness, context);
    });
    return nb::make_tuple(token.reduced_result(), logprob.reduced_result());
  }
};

/// The same on PyTorch's threads and streams. The caller has allocated the results.
struct OnTensors {
  /// With a `dtype`, the head stands for a model's layer: it borrows the weight, and rounds.
  static DecodingHead make(handle weight, handle bias, handle scale, handle softcap, handle dtype) {
    const View weights = torch::borrow_named(kHeadName, "weight", weight);
    const std::optional<View> biases = torch::borrow_optional(bias);
    ops::DecodingOptions options = read_decoding_options(scale, softcap);
    if (!dtype.is_none()) {
      options.dtype = read_dtype(kHeadName, dtype, DType::kFloat32);
      options.rounds_logits = options.borrows_weight = true;
    }
    std::optional<DecodingHead> head;
    torch::run_with_torch(
        weights, [&](const Context& context) { head.emplace(weights, biases, options, context); });
    return std::move(head).value();
  }

  static void update(DecodingHead& head, handle weight, handle bias) {
    const View weights = torch::borrow(weight);
    const std::optional<View> biases = torch::borrow_optional(bias);
    torch::run_with_torch(weights,
                          [&](const Context& context) { head.update(weights, biases, context); });
  }

  static void logits(const DecodingHead& head, handle hidden, handle out) {
    const View input = torch::borrow(hidden);
    const MutableView result = torch::borrow(out);
    torch::run_with_torch(result,
                          [&](const Context& context) { head.logits(input, result, context); });
  }

  static std::int64_t checked_k(const DecodingHead& head, handle hidden, handle k) {
    constexpr std::string_view kOp = "top_logits";
    const std::int64_t count = read_integer(kOp, "k", k);
    ops::selection_shape(head.layout_of_logits(kOp, torch::borrow(hidden)), count, kOp);
    return count;
  }

  static void top_logits(const DecodingHead& head, handle hidden, handle values, handle indices) {
    const View input = torch::borrow(hidden);
    const MutableView best = torch::borrow(values);
    const MutableView classes = torch::borrow(indices);
    torch::run_with_torch(head.layout_of_logits("top_logits", input), [&](const Context& context) {
      head.top_logits(input, best, classes, context);
    });
  }

  static void sample(const DecodingHead& head, handle hidden, handle token, handle logprob,
                     handle filters, handle seed, handle offset) {
    const View input = torch::borrow(hidden);
    const MutableView tokens = torch::borrow(token);
    const MutableView logprobs = torch::borrow(logprob);
    const ops::Filters options = read_filters("sample", filters, torch::borrow_option);
    const ops::Randomness randomness = read_randomness(seed, offset, torch::borrow_option);
    torch::run_with_torch(head.layout_of_logits("sample", input), [&](const Context& context) {
      head.sample(input, tokens, logprobs, options, randomness, context);
    });
  }
};

nb::object statistics_of(const DecodingHead& head) {
  const DecodingHead::Statistics found = head.statistics();
  return nb::make_tuple(found.screened_calls, found.full_calls, found.copy_bytes);
}

}  // namespace

void define_decoding_head(nb::module_& module) {
  nb::class_<DecodingHead>(module, "DecodingHead").def("statistics", statistics_of);
  define(module, "decoding_head", OnArrays::make);
  define(module, "head_logits", OnArrays::logits);
  define(module, "head_top_logits", OnArrays::top_logits);
  define(module, "head_sample", OnArrays::sample);
  define(module, "torch_decoding_head", OnTensors::make);
  define(module, "torch_head_update", OnTensors::update);
  define(module, "torch_head_logits", OnTensors::logits);
  define(module, "torch_head_checked_k", OnTensors::checked_k);
  define(module, "torch_head_top_logits", OnTensors::top_logits);
  define(module, "torch_head_sample", OnTensors::sample);
}

}  // namespace softlane::python
