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
  return name_of(std::get<0>(info.param), std::get<1>(info.param));
}

}  // namespace softlane::test

#define SOFTLANE_FOR_OPS(suite, ops)                                                       \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Combine(ops, testing::ValuesIn(kFloatTypes)), \
                           op_and_type_name)
