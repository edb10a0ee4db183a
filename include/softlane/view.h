// Borrowed, strided arrays: what the ops read and write.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "softlane/dtype.h"

namespace softlane {

inline constexpr std::size_t kMaxRank = 64;

/// A shape, strides, or a list of dims: up to kMaxRank integers, held without allocating.
class Dims {
 public:
  // Not defaulted: `Dims{}` would then clear all of the storage.
  Dims() {}  // NOLINT(modernize-use-equals-default)
  Dims(std::int64_t value) { push_back(value); }
  Dims(std::initializer_list<std::int64_t> values)
      : Dims(std::span(values.begin(), values.size())) {}
  explicit Dims(std::span<const std::int64_t> values) {
    for (const std::int64_t value : values) push_back(value);
  }
  Dims(const Dims& other) { *this = other; }
  Dims& operator=(const Dims& other) {  // NOLINT(bugprone-unhandled-self-assignment)
    size_ = other.size_;
    for (std::size_t i = 0; i < size_; ++i) values_[i] = other.values_[i];
    return *this;
  }
  ~Dims() = default;

  /// Throws ValueError when the list already holds kMaxRank values.
  void push_back(std::int64_t value) {
    if (size_ == kMaxRank) throw_full();
    values_[size_++] = value;
  }

  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  std::int64_t& operator[](std::size_t i) { return values_[i]; }
  std::int64_t operator[](std::size_t i) const { return values_[i]; }
  std::int64_t* begin() { return values_.data(); }
  std::int64_t* end() { return begin() + size_; }
  const std::int64_t* begin() const { return values_.data(); }
  const std::int64_t* end() const { return begin() + size_; }

  friend bool operator==(const Dims& a, const Dims& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }

 private:
  [[noreturn]] static void throw_full();

  std::size_t size_ = 0;
  std::array<std::int64_t, kMaxRank> values_;
};

enum class DeviceType : std::uint8_t { kCpu, kCuda };

/// Where an array's memory lives.
struct Device {
  DeviceType type = DeviceType::kCpu;
  int index = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

/// A read-only array in memory that someone else owns.
///
/// Strides count elements and may be zero or negative; left out, they are row-major. `data` points
/// at the element whose indices are all 0 and needs no alignment. The constructors throw
/// ValueError for a negative size, a wrong number of strides, or an extent beyond 64 bits.
class View {
 public:
  View(const void* data, DType dtype, const Dims& shape, const Dims& strides = {},
       Device device = {});

  template <Element T>
  View(const T* data, const Dims& shape, const Dims& strides = {}, Device device = {})
      : View(data, dtype_of<T>(), shape, strides, device) {}

  const void* data() const { return data_; }
  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  const Dims& shape() const { return shape_; }
  const Dims& strides() const { return strides_; }
  std::size_t rank() const { return shape_.size(); }
  std::int64_t numel() const { return numel_; }

 private:
  const void* data_;
  DType dtype_;
  Device device_;
  std::int64_t numel_ = 1;
  Dims shape_;
  Dims strides_;
};

/// A View that an op may write to.
class MutableView : public View {
 public:
  MutableView(void* data, DType dtype, const Dims& shape, const Dims& strides = {},
              Device device = {})
      : View(data, dtype, shape, strides, device) {}

  template <Element T>
  MutableView(T* data, const Dims& shape, const Dims& strides = {}, Device device = {})
      : View(data, shape, strides, device) {}

  void* data() const { return const_cast<void*>(View::data()); }
};

}  // namespace softlane
