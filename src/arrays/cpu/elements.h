// What the CPU's loops share: they cut their work into blocks, which they hand out to threads and
// convert only if they are not adjacent values already.
#pragma once

#include <algorithm>

#include "arrays/cpu/blocks.h"
#include "arrays/problems.h"
#include "cpu/threads.h"
#include "softlane/config.h"

namespace softlane::arrays::on_cpu {

using std::int64_t;

/// Less work than this is not worth waking a thread for.
inline constexpr int64_t kElementsPerThread = 32768;

template <class T>
const BlockLoops<T>& loops() {
  static const AllBlockLoops& all = *find_loops();
  return all;
}

/// Shares out `tasks` that touch `elements` in all, and calls `f(first, end)` for each share. The
/// threads keep their floating-point mode: unlike the softmax family, these ops have subnormals.
template <class F>
void share(int64_t tasks, int64_t elements, F f) {
  const int64_t most = std::min(tasks, elements / kElementsPerThread);
  const auto workers = static_cast<int>(most < 2 ? 1 : std::min<int64_t>(most, get_num_threads()));
  auto work = [&](int worker) { f(tasks * worker / workers, tasks * (worker + 1) / workers); };
  if (workers == 1) return work(0);
  cpu::default_pool().run(
      workers, [](void* state, int i) { (*static_cast<decltype(work)*>(state))(i); }, &work);
}

inline int block_size(int64_t first, int64_t end) {
  return static_cast<int>(std::min<int64_t>(kBlock, end - first));
}

/// Elements of any dtype, along an axis from `data`, as blocks of T.
template <class T>
struct Elements {
  std::byte* data;
  DType dtype;
  const core::Axis& axis;

  /// The elements themselves, if they are such a block.
  T* in_place(int64_t first, int count) const {
    if (dtype != dtype_of<T>() || axis.stride() != sizeof(T)) return nullptr;
    if (!axis.is_uniform() && first % axis.run() + count > axis.run()) return nullptr;
    std::byte* const start = data + axis.offset(first);
    return reinterpret_cast<std::uintptr_t>(start) % sizeof(T) == 0 ? reinterpret_cast<T*>(start)
                                                                    : nullptr;
  }

  const T* load(int64_t first, int count, T* buffer) const {
    if (const T* const values = in_place(first, count)) return values;
    axis.for_each_run(first, count, [&](int position, int length, int64_t offset) {
      loops<T>().load(dtype, data + offset, axis.stride(), length, buffer + position);
    });
    return buffer;
  }

  void store(int64_t first, int count, const T* values) const {
    axis.for_each_run(first, count, [&](int position, int length, int64_t offset) {
      loops<T>().store(dtype, values + position, length, data + offset, axis.stride());
    });
  }
};

template <class T>
Elements<T> elements_of(const core::Line& line) {
  return {line.data, line.dtype, line.axis};
}

}  // namespace softlane::arrays::on_cpu
