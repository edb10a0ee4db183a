// Tensors as text, in the layout that PyTorch has with its default options.
#include <cmath>
#include <cstdio>
#include <ostream>

#include "tensor/graph.h"

namespace softlane {
namespace {

using namespace detail;

constexpr std::int64_t kSummarisedAbove = 1000;
/// The elements that a summary shows at each end of a dim.
constexpr std::int64_t kEdge = 3;
constexpr int kLineWidth = 80;
constexpr std::string_view kPrefix = "tensor(";

std::string formatted(const char* format, double value) {
  if (std::isnan(value)) return "nan";
  std::array<char, 32> buffer{};
  std::snprintf(buffer.data(), buffer.size(), format, value);
  return buffer.data();
}

/// Each element's text, all of one width.
struct Cells {
  explicit Cells(const Tensor& x) {
    if (x.dtype() == DType::kBool) {
      for (const bool value : x.to_vector<bool>()) add(value ? "True" : "False", true);
    } else if (x.dtype() == DType::kInt64) {
      for (const std::int64_t value : x.to_vector<std::int64_t>()) add(std::to_string(value), true);
    } else {
      add_reals(x.to_vector<double>());
    }
    for (std::string& cell : texts) cell.insert(0, width - std::min(width, cell.size()), ' ');
  }

  std::vector<std::string> texts;
  std::size_t width = 1;

 private:
  void add(std::string text, bool sets_width) {
    if (sets_width) width = std::max(width, text.size());
    texts.push_back(std::move(text));
  }

  /// The format goes by the values that are finite and not 0.
  void add_reals(const std::vector<double>& values) {
    const auto counts = [](double x) { return std::isfinite(x) && x != 0; };
    double least = HUGE_VAL;
    double most = 0;
    bool are_whole = true;
    for (const double x : values) {
      if (!counts(x)) continue;
      least = std::min(least, std::abs(x));
      most = std::max(most, std::abs(x));
      are_whole = are_whole && x == std::ceil(x);
    }
    const bool is_scientific = most / least > 1000 || most > 1e8 || least < 1e-4;
    const char* const format = is_scientific ? "%.4e" : (are_whole ? "%.0f." : "%.4f");
    for (const double x : values) add(formatted(std::isfinite(x) ? format : "%f", x), counts(x));
  }
};

class Printer {
 public:
  explicit Printer(const Tensor& x)
      : shape_(x.shape()), is_summary_(x.numel() > kSummarisedAbove), cells_(shown_of(x)) {}

  std::string text(std::size_t dim = 0) {
    if (dim == shape_.size()) return cells_.texts[next_++];
    const bool is_last = dim + 1 == shape_.size();
    std::vector<std::string> items;
    for (std::int64_t i = 0; i < (is_cut(dim) ? 2 * kEdge : shape_[dim]); ++i) {
      if (is_cut(dim) && i == kEdge) items.emplace_back(is_last ? " ..." : "...");
      items.push_back(text(dim + 1));
    }
    const std::size_t indent = kPrefix.size() + dim;
    const int fit = (kLineWidth - static_cast<int>(indent)) / static_cast<int>(cells_.width + 2);
    const std::size_t per_line = is_last ? std::max(fit, 1) : 1;
    const std::string next_line = "," + std::string(is_last ? 1 : shape_.size() - dim - 1, '\n') +
                                  std::string(indent + 1, ' ');
    std::string result = "[";
    for (std::size_t i = 0; i < items.size(); ++i) {
      result.append(i == 0 ? "" : (i % per_line == 0 ? next_line : ", ")).append(items[i]);
    }
    return result + "]";
  }

 private:
  bool is_cut(std::size_t dim) const { return is_summary_ && shape_[dim] > 2 * kEdge; }

  Tensor shown_of(const Tensor& x) const {
    // A view, so that no more is copied than is shown.
    Geometry ends{{}, {}, x.state().geometry.offset};
    for (std::size_t d = 0; d < shape_.size(); ++d) {
      if (is_cut(d)) {
        ends.shape.push_back(2);
        ends.strides.push_back((shape_[d] - kEdge) * x.strides()[d]);
      }
      if (shape_[d] == 1) continue;
      ends.shape.push_back(is_cut(d) ? kEdge : shape_[d]);
      ends.strides.push_back(x.strides()[d]);
    }
    return alias(x, ends);
  }

  const Dims& shape_;
  bool is_summary_;
  Cells cells_;
  std::size_t next_ = 0;
};

std::vector<std::string> suffixes_of(const Tensor& x) {
  std::vector<std::string> suffixes;
  const bool is_empty = x.numel() == 0;
  if (x.device() != Device{}) suffixes.push_back("device='" + core::text(x.device()) + "'");
  if (is_empty && x.ndim() != 1) suffixes.push_back("size=" + core::text(x.shape()));
  if (x.dtype() != DType::kFloat32 && (is_empty || is_floating(x.dtype()))) {
    suffixes.push_back("dtype=softlane." + core::text(x.dtype()));
  }
  if (!x.is_leaf()) {
    suffixes.push_back(std::string("grad_fn=<") + history_of(x)->name + ">");
  } else if (x.requires_grad()) {
    suffixes.emplace_back("requires_grad=True");
  }
  return suffixes;
}

}  // namespace

std::string to_string(const Tensor& x) {
  std::string result = std::string(kPrefix) + (x.numel() == 0 ? "[]" : Printer(x).text());
  std::size_t used = result.size() - result.rfind('\n') + 1;
  for (const std::string& suffix : suffixes_of(x)) {
    const bool fits = used + suffix.size() + 2 <= kLineWidth;
    result.append(fits ? ", " : ",\n" + std::string(kPrefix.size(), ' ')).append(suffix);
    used = (fits ? used + 2 : kPrefix.size()) + suffix.size();
  }
  return result + ")";
}

std::ostream& operator<<(std::ostream& stream, const Tensor& x) { return stream << to_string(x); }

std::ostream& operator<<(std::ostream& stream, Device device) {
  return stream << core::text(device);
}

}  // namespace softlane
