// Sampling on Python arrays. The typed, documented signatures are in softlane/_sampling.py.
#include <optional>

#include "arguments.h"
#include "array.h"

namespace softlane::python {
namespace {

using nb::handle;

DType logprob_type(const Array& logits) {
  return logits.view().dtype() == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

nb::object sample(handle logits, handle filters, handle seed, handle offset) {
  Call call("sample");
  const Array input(call, "logits", logits);
  Borrower borrow(call);
  const ops::Filters options = read_filters(call.op(), filters, borrow);
  const ops::Randomness randomness = read_randomness(seed, offset, borrow);
  const Dims shape = ops::selection_shape(input.view());
  Array token(call, input, DType::kInt64, shape);
  Array logprob(call, input, logprob_type(input), shape);
  call.run(input.view(), [&](const Context& context) {
    ops::sample(input.view(), token.view(), logprob.view(), options, randomness, context);
  });
  return nb::make_tuple(token.reduced_result(), logprob.reduced_result());
}

nb::object filter_logits(handle logits, handle filters, handle min_keep, handle out) {
  Call call("filter_logits");
  const Array input(call, "logits", logits);
  Borrower borrow(call);
  const ops::Filters options = read_filters(call.op(), filters, borrow);
  const std::int64_t kept = read_integer(call.op(), "min_keep", min_keep);
  Array output = out.is_none() ? Array(call, input, input.view().dtype(), input.view().shape())
                               : Array(call, "out", out, Role::kOut);
  call.run(input.view(), [&](const Context& context) {
    ops::filter_logits(input.view(), output.view(), options, kept, context);
  });
  return output.result();
}

nb::object top_logprobs(handle logits, handle k, handle temperature) {
  Call call("top_logprobs");
  const Array input(call, "logits", logits);
  Borrower borrow(call);
  const auto divisor = temperature.is_none()
                           ? 1.0
                           : read_per_row<double>(call.op(), "temperature", temperature, borrow);
  const Dims shape = ops::selection_shape(input.view(), read_integer(call.op(), "k", k));
  Array values(call, input, logprob_type(input), shape);
  Array indices(call, input, DType::kInt64, shape);
  call.run(input.view(), [&](const Context& context) {
    ops::top_logprobs(input.view(), values.view(), indices.view(), divisor, context);
  });
  return nb::make_tuple(values.result(), indices.result());
}

}  // namespace

void define_sampling_functions(nb::module_& module) {
  define(module, "sample", sample);
  define(module, "filter_logits", filter_logits);
  define(module, "top_logprobs", top_logprobs);
}

}  // namespace softlane::python
