#include "global_memory.h"

#include <array>
#include <cstring>
#include <map>
#include <new>

namespace softlane::cuda::host {
namespace {

constexpr std::align_val_t kAlignment{256};

/// Never destroyed: memory may be freed after the static objects have gone.
auto& allocations = *new std::map<const void*, Allocation>();

/// A kernel goes back and forth between a few allocations.
std::array<Allocation*, 4> recent{};
std::size_t next_recent = 0;

}  // namespace

Allocation& allocate(std::size_t bytes, int device) {
  auto* const data = static_cast<std::byte*>(operator new(bytes, kAlignment));
  std::memset(data, 0xff, bytes);
  return allocations[data] = {data, bytes, device, true, {}};
}

void release(const Allocation& allocation) {
  std::byte* const data = allocation.data;
  recent = {};
  allocations.erase(data);
  operator delete(data, kAlignment);
}

Allocation* find_allocation(const void* address) {
  for (Allocation* const allocation : recent) {
    if (allocation != nullptr && allocation->holds(address, 1)) return allocation;
  }
  const auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  Allocation& last = std::prev(after)->second;
  if (!last.holds(address, 1)) return nullptr;
  return recent[next_recent++ % recent.size()] = &last;
}

}  // namespace softlane::cuda::host
