#include "support/array.h"

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#define NOMINMAX
#include <windows.h>
#else
#include <sys/mman.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "softlane/cuda.h"
#include "support/formats.h"

namespace softlane::test {
namespace {

constexpr char kFiller = '\xff';

#ifdef _WIN32

constexpr std::size_t kPageBytes = 4096;

std::shared_ptr<std::byte> between_guard_pages(std::size_t size) {
  void* const mapping = VirtualAlloc(nullptr, size + 2 * kPageBytes, MEM_RESERVE, PAGE_NOACCESS);
  VirtualAlloc(static_cast<std::byte*>(mapping) + kPageBytes, size, MEM_COMMIT, PAGE_READWRITE);
  return {static_cast<std::byte*>(mapping), [](std::byte* p) { VirtualFree(p, 0, MEM_RELEASE); }};
}

#else

const std::size_t kPageBytes = sysconf(_SC_PAGESIZE);

/// Returns the first guard page.
std::shared_ptr<std::byte> between_guard_pages(std::size_t size) {
  const std::size_t mapped = size + 2 * kPageBytes;
  void* const mapping = mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(static_cast<std::byte*>(mapping) + kPageBytes, size, PROT_READ | PROT_WRITE);
  return {static_cast<std::byte*>(mapping), [mapped](std::byte* p) { munmap(p, mapped); }};
}

#endif

}  // namespace

Dims strides_for(const Dims& shape, Layout layout) {
  std::vector<std::size_t> inner_first(shape.size());
  std::iota(inner_first.rbegin(), inner_first.rend(), 0);
  if (layout == Layout::kTransposed) std::reverse(inner_first.begin(), inner_first.end());
  if (layout == Layout::kChannelsLast && shape.size() > 2) {
    std::rotate(inner_first.begin(), inner_first.end() - 2, inner_first.end() - 1);
  }
  Dims strides = shape;
  std::int64_t step = layout == Layout::kEveryOther ? 2 : 1;
  for (const std::size_t d : inner_first) {
    strides[d] = layout == Layout::kReversed ? -step : step;
    step = step * std::max<std::int64_t>(shape[d], 1) + (layout == Layout::kPaddedRows ? 3 : 0);
  }
  return strides;
}

bool tests_run_on_gpu() {
  const char* const name = std::getenv("SOFTLANE_TEST_DEVICE");  // NOLINT(concurrency-mt-unsafe)
  return name != nullptr && std::string_view(name) == "cuda";
}

Device test_device() {
  return tests_run_on_gpu() ? Device{DeviceType::kCuda, cuda::current_device()} : Device{};
}

Array::Array(DType dtype, const Dims& shape, Placement placement, const Values& values,
             Device device) {
  const Dims strides = strides_for(shape, placement.layout);
  const auto item = static_cast<std::int64_t>(size_of(dtype));
  std::int64_t reach = 0;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    reach += std::max<std::int64_t>(shape[d] - 1, 0) * std::abs(strides[d]) * item;
  }

  size_ = (reach + item + placement.gap + kPageBytes - 1) / kPageBytes * kPageBytes;
  mapping_ = between_guard_pages(size_);
  begin_ = mapping_.get() + kPageBytes;
  std::memset(begin_, kFiller, size_);

  std::byte* origin = begin_ + (placement.at_start ? 0 : size_ - placement.gap - reach - item);
  std::byte* const lowest = origin;
  if (placement.layout == Layout::kReversed) origin += reach;
  view_ = std::make_unique<MutableView>(origin, dtype, shape, strides);
  elements_ = {origin};
  for (std::size_t d = 0; d < shape.size(); ++d) {
    std::vector<std::byte*> longer(elements_.size() * shape[d]);
    std::byte** next = longer.data();
    const std::int64_t step = strides[d] * item;
    for (std::byte* const start : elements_) {
      for (std::int64_t i = 0, size = shape[d]; i < size; ++i) *next++ = start + i * step;
    }
    elements_ = std::move(longer);
  }
  assign(values);
  if (device.type == DeviceType::kCuda) move_to(device, lowest, lowest + reach + item);
}

void Array::move_to(Device device, std::byte* lowest, std::byte* end) {
  // Allocations are aligned to this, so the copy is aligned as the original is.
  constexpr std::uintptr_t kAlignment = 256;
  mirrored_ = {lowest - reinterpret_cast<std::uintptr_t>(lowest) % kAlignment, end};
  on_device_ = cuda::Buffer(mirrored_.size(), {device.index});
  assign({});
  const std::ptrdiff_t origin = static_cast<std::byte*>(view_->data()) - mirrored_.data();
  view_ = std::make_unique<MutableView>(on_device_.data() + origin, view_->dtype(), view_->shape(),
                                        view_->strides(), device);
}

void Array::assign(const Values& values) const {
  for (std::size_t i = 0; i < values.size(); ++i)
    encode(view_->dtype(), values[i], elements_.at(i));
  if (mirrored_.empty()) return;
  cuda::copy_to_device(on_device_.data(), on_device_.stream(), mirrored_.data(), mirrored_.size());
}

void Array::refresh() const {
  if (mirrored_.empty()) return;
  cuda::copy_to_host(mirrored_.data(), on_device_.data(), on_device_.stream(), mirrored_.size());
}

View Array::broadcast(const Dims& shape) const {
  Dims strides = shape;
  std::fill(strides.begin(), strides.end(), 0);
  return {view_->data(), view_->dtype(), shape, strides, view_->device()};
}

Values Array::values() const {
  refresh();
  Values result(elements_.size());
  std::transform(elements_.begin(), elements_.end(), result.begin(),
                 [dtype = view_->dtype()](const std::byte* p) { return decode(dtype, p); });
  return result;
}

std::string Array::bytes() const {
  refresh();
  return {reinterpret_cast<const char*>(begin_), size_};
}

bool Array::gaps_are_intact() const {
  std::string copy = bytes();
  const std::size_t item = size_of(view_->dtype());
  for (const std::byte* element : elements_) std::memset(&copy[element - begin_], kFiller, item);
  return copy == std::string(size_, kFiller);
}

}  // namespace softlane::test
