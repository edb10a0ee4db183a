#include "cpu/row_values.h"

#include <algorithm>
#include <limits>

#include "core/convert.h"
#include "core/dispatch.h"

namespace softlane::cpu {
namespace {

template <class T, class To, class Convert>
void read(const core::Line& line, std::int64_t first, int count, To* to, Convert convert) {
  const std::int64_t stride = line.axis.stride();
  line.axis.for_each_run(first, count, [&](int position, int length, std::int64_t offset) {
    const std::byte* from = line.data + offset;
    if (std::is_same_v<T, To> && stride == sizeof(T)) {
      std::memcpy(to + position, from, length * sizeof(T));
      return;
    }
    for (int i = 0; i < length; ++i) {
      to[position + i] = convert(core::load_unaligned<T>(from + i * stride));
    }
  });
}

}  // namespace

void read_doubles(const core::Line& line, std::int64_t first, int count, double* to) {
  core::with_floating(line.dtype, [&]<class T>(std::type_identity<T>) {
    read<T>(line, first, count, to, [](T x) { return core::convert<double>(x); });
  });
}

void read_labels(const core::Line& line, std::int64_t first, int count, std::int64_t* to) {
  core::with_integer(line.dtype, [&]<class T>(std::type_identity<T>) {
    read<T>(line, first, count, to, [](T x) {
      if constexpr (std::is_same_v<T, std::uint64_t>) {
        x = std::min<T>(x, std::numeric_limits<std::int64_t>::max());
      }
      return static_cast<std::int64_t>(x);
    });
  });
}

std::int64_t read_integer(const core::Line& line, std::int64_t index) {
  return core::with_integer(line.dtype, [&]<class T>(std::type_identity<T>) {
    return static_cast<std::int64_t>(core::load_unaligned<T>(line.data + line.axis.offset(index)));
  });
}

void read_label_weights(const core::Line& weights, const double* table, const std::int64_t* labels,
                        int count, double* to) {
  for (int i = 0; table != nullptr && i < count; ++i) to[i] = table[labels[i]];
  for (int i = 0; table == nullptr && i < count; ++i) {
    read_doubles(weights, labels[i], 1, to + i);
    to[i] = without_payload(to[i]);
  }
}

double without_payload(double x) {
  return std::isnan(x) ? std::numeric_limits<double>::quiet_NaN() : x;
}

void write_if_wanted(const core::Line& line, std::int64_t index, double value, std::int64_t skip) {
  if (line.data == nullptr) return;
  std::byte* const to = line.data + line.axis.offset(index) + skip;
  if (line.dtype == DType::kBool) return core::store_unaligned(to, value != 0);
  core::with_floating(line.dtype, [&]<class T>(std::type_identity<T>) {
    core::store_unaligned(to, core::convert<T>(value));
  });
}

}  // namespace softlane::cpu
