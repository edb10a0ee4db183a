// The one loop of the reductions.
#include <vector>

#include "arrays/cpu/elements.h"

namespace softlane::arrays::on_cpu {
namespace {

/// A task reduces one part of the classes, for one tile of rows. The parts depend on the shape
/// alone, so that results do not depend on the number of threads.
template <class T>
class Reducer {
  using Value = typename Partial<T>::Value;
  /// Fewer classes than this are not worth a call of their own.
  static constexpr int kShortRow = 32;

 public:
  explicit Reducer(const ReduceProblem& problem)
      : problem_(problem),
        input_(problem.input),
        is_packed_(problem.rows > 1 && problem.rows <= kBlock / 4 && input_.rows.is_uniform() &&
                   input_.classes.is_uniform() &&
                   input_.classes.stride() == problem.rows * input_.rows.stride()),
        is_row_per_lane_(is_packed_ || (problem.rows > 1 && problem.classes < kShortRow) ||
                         (input_.rows.run() >= 16 &&
                          std::abs(input_.rows.stride()) < std::abs(input_.classes.stride()))),
        tile_rows_(is_row_per_lane_ ? (problem.classes < kShortRow ? kBlock / 4 : kBlock) : 1),
        tiles_((problem.rows + tile_rows_ - 1) / tile_rows_) {
    constexpr int64_t kTasksWanted = 64;
    const int64_t worthwhile =
        std::min(tile_rows_, problem.rows) * problem.classes / kElementsPerThread;
    parts_ = std::max({std::min({kTasksWanted / tiles_, worthwhile, problem.classes}),
                       problem.classes >> 30, int64_t{1}});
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
        for (int i = 0; i < count; ++i)
          join(problem_.op, to[i], parts[part * problem_.rows + row + i]);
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
        indices[i] = partials[i].index;
      }
      for (int i = 0; std::is_floating_point_v<T> && problem_.divisor != 1 && i < count; ++i) {
        values[i] /= problem_.divisor;
      }
      if (problem_.values.data != nullptr)
        elements_of<Value>(problem_.values).store(row, count, values);
      if (problem_.indices.data != nullptr)
        elements_of<int64_t>(problem_.indices).store(row, count, indices);
    }
  }

  void reduce(int64_t row, int count, int64_t part, Partial<T>* to) const {
    if (problem_.op == ReduceOp::kSum && problem_.classes > 0 && problem_.classes < kShortRow &&
        input_.rows.is_uniform() && input_.classes.is_uniform() &&
        input_.rows.stride() == problem_.classes * input_.classes.stride()) {
      return sum_short_rows(row, count, to);
    }
    const int64_t size = (problem_.classes + parts_ - 1) / parts_;
    const int64_t begin = part * size;
    const int64_t end = std::min(begin + size, problem_.classes);
    for (int done = 0; done < count && begin < end; done += static_cast<int>(tile_rows_)) {
      if (is_row_per_lane_) {
        across(row + done, std::min(static_cast<int>(tile_rows_), count - done), begin, end,
               to + done);
      } else {
        to[done] = along(row + done, begin, end);
      }
    }
  }

  Partial<T> along(int64_t row, int64_t begin, int64_t end) const {
    const Elements<T> elements{input_.data + input_.rows.offset(row), input_.dtype, input_.classes};
    alignas(64) T buffer[kBlock];
    const bool are_halves =
        size_of(input_.dtype) == 2 && input_.classes.is_uniform() && input_.classes.stride() == 2;
    Partial<T> result;
    for (int64_t first = begin, count = 0; first < end; first += count) {
      count = block_size(first, end);
      if (are_halves && count > kHalfStep) count -= count % kHalfStep;
      Partial<T> block =
          are_halves && count % kHalfStep == 0
              ? loops<T>().reduce_halves(problem_.op, input_.dtype, elements.data + 2 * first,
                                         count)
              : loops<T>().reduce(problem_.op, elements.load(first, count, buffer), count);
      block.index = first;
      join(problem_.op, result, block);
    }
    if (problem_.indices.data == nullptr) return result;
    // So far the index is that of the block.
    const int count = block_size(result.index, end);
    const T* const block = elements.load(result.index, count, buffer);
    const auto best = static_cast<T>(result.value);
    const T* const found = best == best
                               ? std::find(block, block + count - 1, best)
                               : std::find_if(block, block + count - 1, [](T x) { return x != x; });
    return {*found, result.index + (found - block)};
  }

  /// Packed rows go through a block several classes at a time.
  void across(int64_t row, int count, int64_t begin, int64_t end, Partial<T>* to) const {
    const int repeats =
        is_packed_ ? static_cast<int>(std::min<int64_t>(kBlock / count, end - begin)) : 1;
    const int width = count * repeats;
    alignas(64) T buffer[kBlock];
    alignas(64) Value sums[kBlock];
    alignas(64) T best[kBlock];
    alignas(64) int steps[kBlock];
    const bool adds = problem_.op == ReduceOp::kSum;
    adds ? void(std::fill_n(sums, width, 0)) : void(std::fill_n(steps, width, 0));
    for (int64_t c = begin; c < end; c += repeats) {
      const int size = count * static_cast<int>(std::min<int64_t>(repeats, end - c));
      const Elements<T> elements{input_.data + input_.classes.offset(c), input_.dtype, input_.rows};
      const T* const block = elements.load(row, size, buffer);
      if (adds) {
        loops<T>().add_rows(block, size, sums);
      } else if (c == begin) {
        std::copy_n(block, size, best);
      } else {
        loops<T>().compare_rows(problem_.op, block, size, static_cast<int>(c - begin), best, steps);
      }
    }
    for (int repeat = 0; repeat < repeats; ++repeat) {
      for (int i = 0, at = repeat * count; i < count; ++i, ++at) {
        const Partial<T> own =
            adds ? Partial<T>{sums[at]} : Partial<T>{best[at], begin + steps[at] + repeat};
        repeat == 0 ? void(to[i] = own) : join(problem_.op, to[i], own);
      }
    }
  }

  /// For short rows that lie end to end: a block is then many whole rows.
  void sum_short_rows(int64_t row, int count, Partial<T>* to) const {
    const auto classes = static_cast<int>(problem_.classes);
    alignas(64) T buffer[kBlock];
    for (int done = 0; done < count; done += kBlock / classes) {
      const int rows = std::min(kBlock / classes, count - done);
      const Elements<T> elements{input_.data + input_.rows.offset(row + done), input_.dtype,
                                 input_.classes};
      loops<T>().sum_each(elements.load(0, rows * classes, buffer), classes, rows, to + done);
    }
  }

  const ReduceProblem& problem_;
  const core::Matrix& input_;
  /// Whether each class of the few rows begins where the last one ends.
  bool is_packed_;
  /// Whether a block is one class of many rows, rather than many classes of one.
  bool is_row_per_lane_;
  int64_t tile_rows_;
  int64_t tiles_;
  int64_t parts_;
};

}  // namespace

void run(const ReduceProblem& problem) {
  with_compute_type(problem.input.dtype, [&]<class T>(std::type_identity<T>) {
    loops<T>();
    Reducer<T>(problem).run();
  });
}

}  // namespace softlane::arrays::on_cpu
