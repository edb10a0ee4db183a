// Stand-ins for what a program may lend to a head.
#pragma once

#include <cstring>

#include "softlane/head.h"
#include "support/case.h"
#include "support/formats.h"

namespace softlane::test {

/// A library's products on the CPU. It refuses what the interface rules out.
class PlainProducts final : public ops::Products {
 public:
  void multiply(const View& a, const View& b, const MutableView& out, bool adds) override {
    for (const View* x : {&a, &b, static_cast<const View*>(&out)}) {
      const bool suits = x->dtype() == a.dtype() || (x == &out && x->dtype() == DType::kFloat32);
      if (!suits || x->numel() == 0 || (x->strides()[0] != 1 && x->strides()[1] != 1)) {
        throw Broken("a product was asked of a matrix that a library does not take");
      }
    }
    multiplications_ += out.numel() * a.shape()[1];
    for (std::int64_t i = 0; i < out.shape()[0]; ++i) {
      for (std::int64_t j = 0; j < out.shape()[1]; ++j) {
        double sum = adds ? decode(out.dtype(), at(out, i, j)) : 0;
        for (std::int64_t k = 0; k < a.shape()[1]; ++k)
          sum += decode(a.dtype(), at(a, i, k)) * decode(b.dtype(), at(b, k, j));
        encode(out.dtype(), sum, at(out, i, j));
      }
    }
  }

  std::int64_t multiplications() const { return multiplications_; }

 private:
  static std::byte* at(const View& x, std::int64_t row, std::int64_t column) {
    const std::int64_t index = row * x.strides()[0] + column * x.strides()[1];
    return static_cast<std::byte*>(const_cast<void*>(x.data())) +
           index * static_cast<std::int64_t>(size_of(x.dtype()));
  }

  std::int64_t multiplications_ = 0;
};

/// A group of one process, which takes every step that several do.
class OneShard final : public ops::Shards {
 public:
  int size() const override { return 1; }
  int rank() const override { return 0; }

  void all_gather(const View& own, const MutableView& all) override {
    const std::size_t bytes = own.numel() * size_of(own.dtype());
    if (own.device().type == DeviceType::kCuda)
      return cuda::copy(all.data(), {}, own.data(), {}, bytes);
    std::memcpy(all.data(), own.data(), bytes);
  }
};

}  // namespace softlane::test
