#include "ops/overlap.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "core/layout.h"

namespace softlane::ops {
namespace {

/// The bytes from a view's lowest address to just past its highest.
struct Extent {
  std::intptr_t begin;
  std::intptr_t end;
};

Extent extent_of(const View& view) {
  const auto size = static_cast<std::int64_t>(size_of(view.dtype()));
  const auto origin = reinterpret_cast<std::intptr_t>(view.data());
  Extent extent{origin, origin + size};
  for (std::size_t d = 0; d < view.rank(); ++d) {
    const std::int64_t span = (view.shape()[d] - 1) * view.strides()[d] * size;
    (span < 0 ? extent.begin : extent.end) += span;
  }
  return extent;
}

/// Decides whether sum(step_i * n_i) can equal a target, for 0 <= n_i <= most_i.
class StepSum {
 public:
  void add(std::int64_t step, std::int64_t most) {
    if (step == 0 || most == 0) return;
    Term* const end = terms_.data() + count_;
    Term* place = std::find_if(terms_.data(), end, [&](const Term& t) { return t.step <= step; });
    if (place == end || place->step != step) {
      std::copy_backward(place, end, end + 1);
      *place = {step, 0};
      ++count_;
    }
    place->most += most;
    reach_ += step * most;
  }

  void add(const View& view) {
    const auto size = static_cast<std::int64_t>(size_of(view.dtype()));
    for (std::size_t d = 0; d < view.rank(); ++d) {
      if (view.shape()[d] > 1) add(std::abs(view.strides()[d]) * size, view.shape()[d] - 1);
    }
    add(1, size - 1);
  }

  bool may_equal(std::int64_t target) { return search(0, target, reach_); }

 private:
  struct Term {
    std::int64_t step;
    std::int64_t most;
  };

  /// Takes the largest step first: the smaller ones leave it few counts to try.
  bool search(int i, std::int64_t target, std::int64_t reach) {  // NOLINT(misc-no-recursion)
    if (i == count_) return target == 0;
    const auto [step, most] = terms_[i];
    reach -= step * most;
    for (std::int64_t n = std::min(most, target / step); n >= 0 && target - n * step <= reach;
         --n) {
      if (--budget_ < 0 || search(i + 1, target - n * step, reach)) return true;
    }
    return false;
  }

  std::array<Term, 2 * kMaxRank + 1> terms_{};
  int count_ = 0;
  std::int64_t reach_ = 0;
  int budget_ = 1 << 20;
};

}  // namespace

bool may_overlap_itself(const View& view) {
  if (view.numel() == 0) return false;
  // Each dim must step over all that the dims inside it cover.
  const Dims order = core::memory_order(view);
  std::int64_t covered = 1;
  for (std::size_t i = order.size(); i-- > 0;) {
    const std::int64_t size = view.shape()[order[i]];
    if (size == 1) continue;
    const std::int64_t step = std::abs(view.strides()[order[i]]);
    if (step < covered) return true;
    covered += step * (size - 1);
  }
  return false;
}

bool may_overlap(const View& a, const View& b) {
  if (a.numel() == 0 || b.numel() == 0) return false;
  const Extent first = extent_of(a);
  const Extent second = extent_of(b);
  if (first.end <= second.begin || second.end <= first.begin) return false;
  // Count up from a's first byte and down from b's last: they share a byte if the two can meet.
  StepSum sum;
  sum.add(a);
  sum.add(b);
  return sum.may_equal(second.end - 1 - first.begin);
}

bool is_same_memory(const View& a, const View& b) {
  if (a.data() != b.data() || size_of(a.dtype()) != size_of(b.dtype()) || a.shape() != b.shape()) {
    return false;
  }
  for (std::size_t d = 0; d < a.rank(); ++d) {
    if (a.shape()[d] > 1 && a.strides()[d] != b.strides()[d]) return false;
  }
  return true;
}

}  // namespace softlane::ops
