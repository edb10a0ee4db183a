// The one strided loop of the elementwise ops, the one of the reductions, and that of indexing.
// Each cuts its work into blocks, which it converts only if they are not adjacent values already.
#include <algorithm>
#include <cstring>
#include <numbers>
#include <vector>

#include "arrays/cpu/blocks.h"
#include "arrays/problems.h"
#include "cpu/threads.h"
#include "softlane/config.h"

namespace softlane::cpu {
// Each is defined by blocks.cpp, if the build has that instruction set.
// clang-format off
namespace avx512 { extern const arrays::on_cpu::AllBlockLoops kBlockLoops; }
namespace avx2 { extern const arrays::on_cpu::AllBlockLoops kBlockLoops; }
namespace neon { extern const arrays::on_cpu::AllBlockLoops kBlockLoops; }
namespace portable { extern const arrays::on_cpu::AllBlockLoops kBlockLoops; }
// clang-format on
}  // namespace softlane::cpu

namespace softlane::arrays::on_cpu {
namespace {

using std::int64_t;

/// Less work than this is not worth waking a thread for.
constexpr int64_t kElementsPerThread = 32768;

const AllBlockLoops* find_loops() {
  const std::string_view name = isa();
#ifdef SOFTLANE_WITH_AVX512
  if (name == "avx512") return &cpu::avx512::kBlockLoops;
#endif
#ifdef SOFTLANE_WITH_AVX2
  if (name == "avx2") return &cpu::avx2::kBlockLoops;
#endif
#ifdef SOFTLANE_WITH_NEON
  if (name == "neon") return &cpu::neon::kBlockLoops;
#endif
#ifdef SOFTLANE_WITH_PORTABLE
  if (name == "portable") return &cpu::portable::kBlockLoops;
#endif
  return nullptr;
}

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

int block_size(int64_t first, int64_t end) { return static_cast<int>(std::min<int64_t>(kBlock, end - first)); }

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
    return reinterpret_cast<std::uintptr_t>(start) % sizeof(T) == 0 ? reinterpret_cast<T*>(start) : nullptr;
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

template <class T>
void map_range(const MapProblem& problem, int64_t begin, int64_t end) {
  const MapOp op = problem.formula.op;
  const MapConstants<T> constants = problem.formula.constants<T>();
  const Elements<T> output = elements_of<T>(problem.output);
  alignas(64) T buffers[4][kBlock];
  const T* inputs[3] = {buffers[0], buffers[0], buffers[0]};
  for (int64_t first = begin; first < end; first += kBlock) {
    const int count = block_size(first, end);
    T* const in_place = output.in_place(first, count);
    T* const to = in_place != nullptr ? in_place : buffers[3];
    for (int i = 0; i < problem.input_count; ++i) {
      const core::Line& input = problem.inputs[i];
      const bool is_constant = input.axis.is_uniform() && input.axis.stride() == 0;
      if (is_constant && first > begin) continue;
      inputs[i] = elements_of<T>(input).load(first, count, op == MapOp::kCopy && !is_constant ? to : buffers[i]);
    }
    for (int i = std::max(problem.input_count, 1); i < 3; ++i) inputs[i] = inputs[0];

    const T* results = to;
    if (op == MapOp::kCopy) {
      results = inputs[0];
    } else if (op < MapOp::kRange) {
      loops<T>().map(op, inputs, constants, count, to);
    } else {
      const auto cos_pi = []<class Real>(Real x) { return std::cos(std::numbers::pi_v<Real> * x); };
      for (int i = 0; i < count; ++i) to[i] = generate(op, first + i, constants, cos_pi);
    }
    if (results != in_place) output.store(first, count, results);
  }
}

/// A task reduces one part of the classes, for one tile of rows. The parts depend on the shape
/// alone, so that results do not depend on the number of threads.
template <class T>
class Reducer {
  using Value = typename Partial<T>::Value;

 public:
  explicit Reducer(const ReduceProblem& problem)
      : problem_(problem),
        input_(problem.input),
        is_across_(problem.rows > 1 &&
                   (problem.classes < 32 || (input_.rows.run() >= 16 && std::abs(input_.rows.stride()) <
                                                                           std::abs(input_.classes.stride())))),
        tile_rows_(is_across_ ? (problem.classes < 32 ? kBlock / 4 : kBlock) : 1),
        tiles_((problem.rows + tile_rows_ - 1) / tile_rows_) {
    constexpr int64_t kTasksWanted = 64;
    const int64_t worthwhile = std::min(tile_rows_, problem.rows) * problem.classes / kElementsPerThread;
    parts_ = std::max({std::min({kTasksWanted / tiles_, worthwhile, problem.classes}), problem.classes >> 30, int64_t{1}});
  }

  void run() const {
    std::vector<Partial<T>> parts(parts_ > 1 ? parts_ * problem_.rows : 0);
    share(tiles_ * parts_, problem_.rows * problem_.classes, [&](int64_t begin, int64_t end) {
      if (parts_ == 1) {
        return finish(begin * tile_rows_, std::min(end * tile_rows_, problem_.rows),
                      [&](int64_t row, int count, Partial<T>* to) { reduce(row, count, 0, to); });
      }
      for (int64_t task = begin; task < end; ++task) {
        const int64_t row = task / parts_ * tile_rows_;
        reduce(row, static_cast<int>(std::min(tile_rows_, problem_.rows - row)), task % parts_,
               &parts[task % parts_ * problem_.rows + row]);
      }
    });
    if (parts_ == 1) return;
    finish(0, problem_.rows, [&](int64_t row, int count, Partial<T>* to) {
      for (int64_t part = 0; part < parts_; ++part) {
        for (int i = 0; i < count; ++i) join(problem_.op, to[i], parts[part * problem_.rows + row + i]);
      }
    });
  }

 private:
  /// Writes the results that `find(first_row, count, partials)` gives.
  template <class F>
  void finish(int64_t begin, int64_t end, F find) const {
    constexpr int64_t kRows = kBlock;
    for (int64_t row = begin; row < end; row += kRows) {
      const int count = block_size(row, end);
      // Not an array, all of which would be initialised for a single row.
      std::vector<Partial<T>> partials(count);
      find(row, count, partials.data());
      Value values[kRows];
      int64_t indices[kRows];
      for (int i = 0; i < count; ++i) {
        values[i] = partials[i].value;
        if constexpr (std::is_floating_point_v<T>) values[i] /= problem_.divisor;
        indices[i] = partials[i].index;
      }
      if (problem_.values.data != nullptr) elements_of<Value>(problem_.values).store(row, count, values);
      if (problem_.indices.data != nullptr) elements_of<int64_t>(problem_.indices).store(row, count, indices);
    }
  }

  void reduce(int64_t row, int count, int64_t part, Partial<T>* to) const {
    const int64_t size = (problem_.classes + parts_ - 1) / parts_;
    const int64_t begin = part * size;
    const int64_t end = std::min(begin + size, problem_.classes);
    for (int done = 0; done < count && begin < end; done += static_cast<int>(tile_rows_)) {
      if (is_across_) {
        across(row + done, std::min(static_cast<int>(tile_rows_), count - done), begin, end, to + done);
      } else {
        to[done] = along(row + done, begin, end);
      }
    }
  }

  Partial<T> along(int64_t row, int64_t begin, int64_t end) const {
    const Elements<T> elements{input_.data + input_.rows.offset(row), input_.dtype, input_.classes};
    alignas(64) T buffer[kBlock];
    Partial<T> result;
    for (int64_t first = begin; first < end; first += kBlock) {
      const int count = block_size(first, end);
      Partial<T> block = loops<T>().reduce(problem_.op, elements.load(first, count, buffer), count);
      block.index = first;
      join(problem_.op, result, block);
    }
    if (problem_.indices.data == nullptr) return result;
    // So far the index is that of the block.
    const int count = block_size(result.index, end);
    const T* const block = elements.load(result.index, count, buffer);
    const auto best = static_cast<T>(result.value);
    const T* const found = best == best ? std::find(block, block + count - 1, best)
                                        : std::find_if(block, block + count - 1, [](T x) { return x != x; });
    return {*found, result.index + (found - block)};
  }

  void across(int64_t row, int count, int64_t begin, int64_t end, Partial<T>* to) const {
    alignas(64) T buffer[kBlock];
    const auto load = [&](int64_t c) {
      return Elements<T>{input_.data + input_.classes.offset(c), input_.dtype, input_.rows}.load(row, count, buffer);
    };
    if (problem_.op == ReduceOp::kSum) {
      alignas(64) Value sums[kBlock];
      std::fill_n(sums, count, 0);
      for (int64_t c = begin; c < end; ++c) loops<T>().add_rows(load(c), count, sums);
      for (int i = 0; i < count; ++i) to[i].value = sums[i];
      return;
    }
    alignas(64) T best[kBlock];
    alignas(64) int indices[kBlock];
    std::copy_n(load(begin), count, best);
    std::fill_n(indices, count, 0);
    for (int64_t c = begin + 1; c < end; ++c) {
      loops<T>().compare_rows(problem_.op, load(c), count, static_cast<int>(c - begin), best, indices);
    }
    for (int i = 0; i < count; ++i) to[i] = {best[i], begin + indices[i]};
  }

  const ReduceProblem& problem_;
  const core::Matrix& input_;
  /// Whether a block is one class of many rows, rather than many classes of one.
  bool is_across_;
  int64_t tile_rows_;
  int64_t tiles_;
  int64_t parts_;
};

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

void run(const MapProblem& problem) {
  with_compute_type(problem.formula.dtype, [&]<class T>(std::type_identity<T>) {
    loops<T>();  // A bad SOFTLANE_ISA throws here, and not on a worker.
    share((problem.count + kBlock - 1) / kBlock, problem.count, [&](int64_t begin, int64_t end) {
      map_range<T>(problem, begin * kBlock, std::min(end * kBlock, problem.count));
    });
  });
}

void run(const ReduceProblem& problem) {
  with_compute_type(problem.input.dtype, [&]<class T>(std::type_identity<T>) {
    loops<T>();
    Reducer<T>(problem).run();
  });
}

void run(const MoveProblem& problem) {
  const auto count = static_cast<int64_t>(problem.rows.size());
  const core::Axis& axis = problem.indexed.axis;
  with_stored_type(problem.indexed.dtype, [&]<class T>(std::type_identity<T>) {
    const int64_t row_bytes = problem.row_size * int64_t{sizeof(T)};
    const bool copies_rows = problem.move == Move::kGather && axis.is_uniform() && axis.stride() == sizeof(T);
    share(count, count * problem.row_size, [&](int64_t begin, int64_t end) {
      for (int64_t number = begin; number < end; ++number) {
        const Placed& placed = problem.rows[number];
        if (copies_rows) {
          std::memcpy(problem.dense + placed.row * row_bytes, problem.indexed.data + placed.offset, row_bytes);
          continue;
        }
        for (int64_t i = 0; i < problem.row_size; ++i) {
          move_element<T>(HostMemory(), problem.move, problem.rows.data(), count, number,
                          problem.dense + i * sizeof(T), row_bytes, problem.indexed.data + axis.offset(i));
        }
      }
    });
  });
}

}  // namespace softlane::arrays::on_cpu
