// The fixture for tests that run once for each op and floating dtype.
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <tuple>

#include "support/case.h"
#include "support/formats.h"

namespace softlane::test {

class EachOpAndType : public testing::TestWithParam<std::tuple<Op, DType>> {
 protected:
  static Case with_shape(const Dims& shape) {
    return {.op = std::get<0>(GetParam()), .dtype = std::get<1>(GetParam()), .shape = shape};
  }
};

inline std::string op_and_type_name(const testing::TestParamInfo<std::tuple<Op, DType>>& info) {
  constexpr std::array<const char*, kOps.size()> kNames = {
      "softmax",    "log_softmax", "logsumexp", "softmax_backward", "log_softmax_backward",
      "index_loss", "dense_loss"};
  return kNames.at(static_cast<std::size_t>(std::get<0>(info.param))) + std::string("_") +
         std::string(name_of(std::get<1>(info.param)));
}

/// A loss with every option in use.
inline LossSetup all_options(Form form, ops::Reduction reduction) {
  return {.form = form,
          .reduction = reduction,
          .smoothing = 0.1,
          .class_weights = true,
          .sample_weights = true,
          .ignores = true,
          .grad_output = true};
}

}  // namespace softlane::test

#define SOFTLANE_FOR_OPS(suite, ops)                                                       \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Combine(ops, testing::ValuesIn(kFloatTypes)), \
                           op_and_type_name)
