// Conversions of elements and packs, and access to single elements of any dtype and alignment.
#pragma once

#include "cuda/kernels/lanes.h"

namespace softlane::cuda {

template <class Real, class T>
SOFTLANE_INLINE Real to_real(T x) {
  if constexpr (core::Half<T>) {
    return device::to_float(x);
  } else {
    return static_cast<Real>(x);
  }
}

template <class T, class Real>
SOFTLANE_INLINE T to_element(Real x) {
  if constexpr (core::Half<T>) {
    return {static_cast<std::uint16_t>(device::round_pair<T>(static_cast<float>(x), 0))};
  } else {
    return static_cast<T>(x);
  }
}

template <class T>
SOFTLANE_INLINE Pack<T> decode(const Raw& raw) {
  return Pack<T>::generate([&](int i) SOFTLANE_INLINE_LAMBDA {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const std::uint32_t pair = raw.word[i / 2];
      return core::bits_as<float>(i % 2 == 0 ? pair << 16U : pair & 0xffff0000U);
    } else if constexpr (std::is_same_v<T, Float16>) {
      return device::to_float(T{static_cast<std::uint16_t>(raw.word[i / 2] >> (i % 2 * 16))});
    } else if constexpr (std::is_same_v<T, float>) {
      return core::bits_as<float>(raw.word[i]);
    } else {
      return core::bits_as<double>(std::uint64_t{raw.word[2 * i + 1]} << 32U | raw.word[2 * i]);
    }
  });
}

template <class T>
SOFTLANE_INLINE Raw encode(const Pack<T>& pack) {
  Raw raw;
  SOFTLANE_UNROLL
  for (int i = 0; i < Raw::kWords; ++i) {
    if constexpr (core::Half<T>) {
      raw.word[i] = device::round_pair<T>(pack.lane[2 * i], pack.lane[2 * i + 1]);
    } else if constexpr (std::is_same_v<T, float>) {
      raw.word[i] = core::bits_as<std::uint32_t>(pack.lane[i]);
    } else {
      const auto bits = core::bits_as<std::uint64_t>(pack.lane[i / 2]);
      raw.word[i] = static_cast<std::uint32_t>(bits >> (i % 2 * 32));
    }
  }
  return raw;
}

/// The lanes of `piece(0)`, `piece(1)` and so on, side by side.
template <class V, class Piece, class F>
SOFTLANE_INLINE V join_pieces(F&& piece) {
  constexpr int kPieces = V::kSize / Piece::kSize;
  Piece pieces[kPieces];
  SOFTLANE_UNROLL
  for (int i = 0; i < kPieces; ++i) pieces[i] = piece(i);
  return V::generate([&](int i) { return pieces[i / Piece::kSize].lane[i % Piece::kSize]; });
}

template <class Real, class V>
SOFTLANE_INLINE Real largest_of(Real first, const V& others) {
  SOFTLANE_UNROLL
  for (const Real x : others.lane) first = device::maximum(first, x);
  return first;
}

/// Added in pairs.
template <class V>
SOFTLANE_INLINE typename V::Real sum_of_lanes(V x) {
  SOFTLANE_UNROLL
  for (int step = 1; step < V::kSize; step *= 2) {
    SOFTLANE_UNROLL
    for (int i = 0; i < V::kSize; i += 2 * step) x.lane[i] += x.lane[i + step];
  }
  return x.lane[0];
}

template <core::Half T>
SOFTLANE_INLINE float larger_of_pair(std::uint32_t pair) {
  const Pack<T> x = decode<T>({{pair}});
  return device::maximum(x.lane[0], x.lane[1]);
}

/// The largest element of several packs. Halves are compared two at a time, as they are stored.
template <class T>
class RunningMaximum {
  using Real = core::ComputeType<T>;

 public:
  SOFTLANE_INLINE RunningMaximum() {
    if constexpr (core::Half<T>) {
      largest_ = device::round_pair<T>(-core::infinity<Real>(), -core::infinity<Real>());
    } else {
      largest_ = -core::infinity<Real>();
    }
  }

  SOFTLANE_INLINE void add(const Raw& raw) {
    if constexpr (core::Half<T>) {
      SOFTLANE_UNROLL
      for (const std::uint32_t pair : raw.word) {
        largest_ = device::maximum_of_pairs<T>(largest_, pair);
      }
    } else {
      largest_ = largest_of(largest_, decode<T>(raw));
    }
  }

  SOFTLANE_INLINE Real value() const {
    if constexpr (core::Half<T>) {
      return larger_of_pair<T>(largest_);
    } else {
      return largest_;
    }
  }

 private:
  std::conditional_t<core::Half<T>, std::uint32_t, Real> largest_;
};

template <class T>
SOFTLANE_INLINE core::ComputeType<T> largest_in(const Raw& raw) {
  if constexpr (core::Half<T>) {
    std::uint32_t pair = raw.word[0];
    SOFTLANE_UNROLL
    for (int i = 1; i < Raw::kWords; ++i) pair = device::maximum_of_pairs<T>(pair, raw.word[i]);
    return larger_of_pair<T>(pair);
  } else {
    const Pack<T> x = decode<T>(raw);
    return largest_of(x.lane[0], x);
  }
}

SOFTLANE_INLINE std::int64_t offset_of(const Axis& axis, std::int64_t index) {
  std::int64_t offset = 0;
  SOFTLANE_NO_UNROLL
  for (int d = 0; d < axis.inner_dims; ++d) {
    // A run-time index would put a lean kernel's copy of its arguments in local memory.
    static_assert(Axis::kNearDims == 2);
    const Dim dim = d == 0   ? Dim(axis.near[0])
                    : d == 1 ? Dim(axis.near[1])
                             : device::load_global<Dim>(axis.far + (d - Axis::kNearDims));
    const auto outer = static_cast<std::int64_t>(static_cast<std::uint64_t>(index) /
                                                 static_cast<std::uint64_t>(dim.size));
    offset += (index - outer * dim.size) * dim.stride;
    index = outer;
  }
  return offset + index * axis.stride;
}

/// How far `address` lies past a multiple of `bytes`, a power of two.
SOFTLANE_INLINE int misalignment(const void* address, int bytes) {
  return static_cast<int>(reinterpret_cast<std::uintptr_t>(address)) & (bytes - 1);
}

/// An element of `bytes` bytes, in the low bits.
SOFTLANE_INLINE std::uint64_t load_bits(const std::byte* from, int bytes) {
  if (bytes >= 4 && misalignment(from, bytes) == 0) [[likely]] {
    return bytes == 8 ? device::load_global<std::uint64_t>(from)
                      : device::load_global<std::uint32_t>(from);
  }
  if (bytes == 2 && misalignment(from, 2) == 0) return device::load_global<std::uint16_t>(from);
  std::uint64_t bits = 0;
  SOFTLANE_NO_UNROLL
  for (int i = bytes; i-- > 0;) bits = bits << 8U | device::load_global<std::uint8_t>(from + i);
  return bits;
}

template <class T>
SOFTLANE_INLINE int size_in_bytes(std::type_identity<T> /*type*/) {
  return sizeof(T);
}

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 2, std::uint16_t,
                                  std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>>;

SOFTLANE_INLINE int floating_bytes(DType dtype) {
  return core::with_floating(dtype, [](auto type) { return size_in_bytes(type); });
}

template <class Real>
SOFTLANE_INLINE Real load_real(const std::byte* from, DType dtype) {
  const std::uint64_t bits = load_bits(from, floating_bytes(dtype));
  return core::with_floating(dtype, [&]<class T>(std::type_identity<T>) {
    return to_real<Real>(core::bits_as<T>(static_cast<BitsOf<T>>(bits)));
  });
}

template <class Real>
SOFTLANE_INLINE void store_real(std::byte* to, DType dtype, Real x) {
  std::uint64_t bits = core::with_floating(dtype, [&]<class T>(std::type_identity<T>) {
    return std::uint64_t{core::bits_as<BitsOf<T>>(to_element<T>(x))};
  });
  const int bytes = floating_bytes(dtype);
  if (bytes == 4 && misalignment(to, 4) == 0) [[likely]] {
    return device::store_global(to, static_cast<std::uint32_t>(bits));
  }
  SOFTLANE_NO_UNROLL
  for (int i = 0; i < bytes; ++i, bits >>= 8U) {
    device::store_global(to + i, static_cast<std::uint8_t>(bits));
  }
}

/// Whether one instruction moves an element of the line as a T. Most lines are like that, and the
/// general way takes thirty.
template <class T>
SOFTLANE_INLINE bool is_array_of(const Line& line) {
  constexpr DType kType = dtype_of<T>();
  return line.is_regular && line.dtype == kType;
}

template <class Real>
SOFTLANE_INLINE Real read(const Line& line, std::int64_t index) {
  if (is_array_of<Real>(line)) [[likely]] {
    return device::load_global<Real>(line.data + index * line.axis.stride);
  }
  return load_real<Real>(line.data + offset_of(line.axis, index), line.dtype);
}

template <class Real>
SOFTLANE_INLINE void write(const Line& line, std::int64_t index, Real x) {
  if (is_array_of<Real>(line)) [[likely]] {
    return device::store_global(line.data + index * line.axis.stride, x);
  }
  store_real(line.data + offset_of(line.axis, index), line.dtype, x);
}

/// The same for a line that may have no data.
template <class Real>
SOFTLANE_INLINE void write_if_wanted(const Line& line, std::int64_t index, Real x) {
  if (line.data != nullptr) write(line, index, x);
}

/// And for a boolean one.
SOFTLANE_INLINE void write_flag(const Line& line, std::int64_t index, bool flag) {
  if (line.data == nullptr) return;
  device::store_global(line.data + offset_of(line.axis, index), static_cast<std::uint8_t>(flag));
}

template <class T>
SOFTLANE_INLINE T read(const Deferred<T>& value) {
  return value.on_device != nullptr ? device::load_global<T>(value.on_device) : value.on_host;
}

SOFTLANE_INLINE std::byte* start_of(const StridedRows& rows, std::int64_t row) {
  return rows.first.data + offset_of(rows.first.axis, row);
}

/// Element `c` of the row that begins at `start`.
template <class Real>
SOFTLANE_INLINE Real element_of(const StridedRows& rows, const std::byte* start, std::int64_t c) {
  const std::byte* const from = start + c * rows.stride;
  if (is_array_of<Real>(rows.first)) return device::load_global<Real>(from);
  return load_real<Real>(from, rows.first.dtype);
}

}  // namespace softlane::cuda
