// The loop that gathers and scatters for index tensors.
#include <cstring>

#include "arrays/cpu/elements.h"

namespace softlane::arrays::on_cpu {
namespace {

struct HostMemory {
  template <class T>
  static T read(const void* from) {
    return core::load_unaligned<T>(from);
  }
  template <class T>
  static void write(void* to, const T& value) {
    core::store_unaligned(to, value);
  }
};

}  // namespace

void run(const MoveProblem& problem) {
  const auto count = static_cast<int64_t>(problem.rows.size());
  const core::Axis& axis = problem.indexed.axis;
  with_stored_type(problem.indexed.dtype, [&]<class T>(std::type_identity<T>) {
    const int64_t row_bytes = problem.row_size * int64_t{sizeof(T)};
    const bool copies_rows =
        problem.move == Move::kGather && axis.is_uniform() && axis.stride() == sizeof(T);
    share(count, count * problem.row_size, [&](int64_t begin, int64_t end) {
      for (int64_t number = begin; number < end; ++number) {
        const Placed& placed = problem.rows[number];
        if (copies_rows) {
          std::memcpy(problem.dense + placed.row * row_bytes, problem.indexed.data + placed.offset,
                      row_bytes);
          continue;
        }
        for (int64_t i = 0; i < problem.row_size; ++i) {
          move_element<T>(HostMemory(), problem.move, problem.rows.data(), count, number,
                          problem.dense + i * sizeof(T), row_bytes,
                          problem.indexed.data + axis.offset(i));
        }
      }
    });
  });
}

}  // namespace softlane::arrays::on_cpu
