#include "cpu/screen.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <span>

#include "core/message.h"
#include "core/os.h"
#include "cpu/backend.h"
#include "cpu/float_mode.h"
#include "cpu/isa.h"
#include "cpu/threads.h"

namespace softlane::cpu {
namespace {

/// With more, the bound on a sum's rounding would no longer hold.
constexpr std::int64_t kMostScreenedFeatures = 1 << 20;

/// Takes from h its multiple of a center, which may be empty, and returns that multiple.
float take_center(std::span<float> h, std::span<const float> center) {
  const auto dot = [&](auto x) {
    return std::inner_product(center.begin(), center.end(), x.begin(), 0.0, std::plus(),
                              std::multiplies<double>());
  };
  const double squares = dot(center);
  if (squares < kLeastScreenScale) return 0;
  const auto multiple = static_cast<float>(dot(h) / squares);
  for (std::size_t i = 0; i < h.size(); ++i)
    h[i] = static_cast<float>(h[i] - double{multiple} * center[i]);
  return multiple;
}

/// Quantizes a hidden state, which is padded to whole lines. Returns false if it is out of range.
[[gnu::noinline]] bool quantize_hidden(std::span<float> h, std::span<const float> center,
                                       float largest_norm, std::uint32_t* words, ScannedRow& row) {
  const double whole_norm = std::sqrt(std::inner_product(h.begin(), h.end(), h.begin(), 0.0,
                                                         std::plus(), std::multiplies<double>()));
  if (!(whole_norm < kMostScreened)) return false;
  row.centers = take_center(h, center);
  double largest = 0;
  double sum = 0;
  double squares = 0;
  for (const double x : h) {
    largest = std::max(largest, std::abs(x));
    sum += std::abs(x);
    squares += x * x;
  }
  // Rounding at most doubles a value, so no sum of products with bytes reaches 2^31.
  row.step =
      static_cast<float>(std::max({largest / 32766, sum * 0x1p-23, double{kLeastScreenScale}}));
  double errors = 0;
  for (std::size_t i = 0; i < h.size(); ++i) {
    const double q = (h[i] / double{row.step} + 0x1.8p52) - 0x1.8p52;
    errors += (h[i] - q * row.step) * (h[i] - q * row.step);
    const auto half = static_cast<std::uint32_t>(static_cast<std::int32_t>(q)) & 0xffffU;
    words[i / 4 * 2 + i % 2] |= half << (i / 2 % 2 * 16);
  }
  const auto above = [](double x) {
    return static_cast<float>(x * (1 + 0x1p-10) + kLeastScreenScale) *
           tuning::thresholds.margin_factor;
  };
  row.words = words;
  // The real products of h and of the center are rounded in proportion to their own norms.
  const auto features = static_cast<double>(h.size());
  const double rounding = row.centers == 0 ? 0
                                           : 2 * whole_norm * roundoff_of(std::ssize(h)) *
                                                 (largest_norm + std::sqrt(features));
  row.slack = above(std::sqrt(errors) * largest_norm + rounding);
  row.norm = above(std::sqrt(squares));
  // Each term of a real product may be flushed to zero.
  row.floor = static_cast<float>(features * 0x1p-120 * (1 + std::abs(row.centers)));
  return true;
}

}  // namespace

bool Screen::suits(const core::ProductOperand& weight) {
  const core::StridedMatrix& w = weight.values;
  return weight.precision != DType::kFloat64 && w.columns > 0 &&
         w.columns <= kMostScreenedFeatures &&
         w.column_stride == static_cast<std::ptrdiff_t>(size_of(w.dtype)) &&
         w.rows * w.columns >= tuning::thresholds.screened_from_weights;
}

Screen::Screen(std::int64_t classes, std::int64_t features)
    : classes_(classes),
      features_(features),
      blocks_(padded(classes) / kScreenBlockClasses),
      memory_(acquire_block(blocks_.size() * screen_block_bytes(features))) {
  if (memory_.data == nullptr) {
    core::fail<MemoryError>("DecodingHead", "could not allocate ", bytes(),
                            " bytes for its int8 copy");
  }
}

template <class F>
void Screen::for_each_run(const Context& context, F f) const {
  ThreadPool& threads = threads_of(context);
  const std::int64_t tiles = padded(classes_) / kScreenTileClasses;
  const auto workers = static_cast<int>(std::clamp<std::int64_t>(
      std::min(16 * classes_ * features_ / tuning::thresholds.products_per_thread, tiles), 1,
      std::max(threads.size(), 1)));
  const auto shares = static_cast<int>(std::min(tiles, std::int64_t{16} * workers));
  for_each_share(threads, workers, shares, [&](int share, int /*worker*/) {
    f(tiles * share / shares * kScreenTileClasses,
      tiles * (share + 1) / shares * kScreenTileClasses);
  });
}

void Screen::update(const core::ProductOperand& weight, const Context& context) {
  const ScreenKernels& kernels = active_kernels().products->screen;
  const std::int64_t block_bytes = screen_block_bytes(features_);
  const KernelFloatMode mode;
  std::atomic<bool> has_changed = false;
  for_each_run(context, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t c = first; c < end; c += kScreenBlockClasses) {
      const core::ProductOperand classes = weight.with(
          c < classes_ ? weight.values.with_rows(c, kScreenBlockClasses) : core::StridedMatrix{});
      const std::uint64_t checksum = kernels.checksum(classes);
      Block& block = blocks_[c / kScreenBlockClasses];
      if (block.norm >= 0 && block.checksum == checksum) continue;
      std::byte* const to =
          static_cast<std::byte*>(memory_.data) + c / kScreenBlockClasses * block_bytes;
      if (classes.values.rows < kScreenBlockClasses) std::memset(to, 0, block_bytes);
      block = {checksum, kernels.quantize(classes, to)};
      has_changed.store(true, std::memory_order_relaxed);
    }
  });
  if (has_changed) center_.reset();
  largest_norm_ = std::ranges::max(blocks_, {}, &Block::norm).norm;
}

std::vector<float> Screen::widened(const core::ProductOperand& hidden,
                                   const Context& context) const {
  const std::int64_t rows = hidden.values.rows;
  std::vector<float> wide(rows * screen_lines(features_) * kScreenLineFeatures);
  run(core::CopyProblem{hidden, dense_rows(std::span(wide), rows).with_columns(0, features_)},
      context);
  return wide;
}

std::shared_ptr<const Screen::Center> Screen::center() const {
  const std::lock_guard lock(center_mutex_);
  return center_;
}

bool Screen::center_on(const core::ProductOperand& hidden, const core::ProductOperand& weight,
                       const Context& context) const {
  if (center() != nullptr) return false;
  Center made{widened(hidden, context), std::vector<float>(padded(classes_))};
  run(core::ProductProblem{hidden, weight,
                           dense_rows(std::span(made.products), 1).with_columns(0, classes_)},
      context);
  const std::lock_guard lock(center_mutex_);
  center_ = std::make_shared<const Center>(std::move(made));
  return true;
}

bool Screen::bound(const core::ProductOperand& hidden, const float* bias,
                   const core::StridedMatrix& bounds, const Context& context) const {
  if (!core::is_finite(largest_norm_)) return false;
  const std::int64_t count = bounds.rows;
  std::vector<float> wide = widened(hidden, context);
  const std::int64_t pitch = std::ssize(wide) / count;
  const std::shared_ptr<const Center> center = this->center();
  std::vector<std::uint32_t> words(wide.size() / 2);
  std::vector<ScannedRow> rows(count);
  const KernelFloatMode mode;
  for (std::int64_t i = 0; i < count; ++i) {
    rows[i].bounds = reinterpret_cast<float*>(bounds.at(i, 0));
    if (!quantize_hidden(std::span(wide).subspan(i * pitch, pitch),
                         center ? std::span(center->hidden) : std::span<const float>(),
                         largest_norm_, &words[i * pitch / 2], rows[i])) {
      return false;
    }
  }
  const auto scan = active_kernels().products->screen.scan;
  const bool uses_vnni = tuning::thresholds.scans_with_vnni && os::processor().has_vnni;
  for_each_run(context, [&](std::int64_t first, std::int64_t end) {
    scan({static_cast<const std::byte*>(memory_.data), features_, first, end, rows.data(), count,
          center ? center->products.data() : nullptr, bias, uses_vnni});
  });
  return true;
}

}  // namespace softlane::cpu
