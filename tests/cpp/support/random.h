// A seeded source of numbers.
#pragma once

#include <cstdint>

namespace softlane::test {

/// SplitMix64: the standard engines would take longer than the ops under test.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}
  double uniform() { return static_cast<double>(next() >> 11U) * 0x1p-53; }
  /// Bell-shaped, with deviation 1.
  double normal() { return (uniform() + uniform() + uniform()) * 2 - 3; }
  std::int64_t below(std::int64_t end) { return static_cast<std::int64_t>(next() % end); }

 private:
  std::uint64_t next() {
    std::uint64_t z = state_ += 0x9e3779b97f4a7c15U;
    z = (z ^ (z >> 30U)) * 0xbf58476d1ce4e5b9U;
    z = (z ^ (z >> 27U)) * 0x94d049bb133111ebU;
    return z ^ (z >> 31U);
  }

  std::uint64_t state_;
};

}  // namespace softlane::test
