// The one elementwise kernel, the one that reduces, and the one that indexes.
#include "arrays/cuda/arguments.h"
#include "cuda/kernels/elements.h"
#include "cuda/kernels/team.h"

namespace softlane::arrays::on_gpu {

namespace device = cuda::device;
using cuda::offset_of;

/// A tensor's elements are aligned to their size.
struct DeviceMemory {
  template <class T>
  SOFTLANE_INLINE static T read(const void* from) {
    return device::load_global<T>(from);
  }
  template <class T>
  SOFTLANE_INLINE static void write(void* to, const T& value) {
    device::store_global(to, value);
  }
};

/// The dtype is chosen once for all the elements, so that their loads are in flight together.
template <class T, int kCount>
SOFTLANE_INLINE void load(const std::byte* data, DType dtype, const std::int64_t (&offsets)[kCount],
                          T (&to)[kCount]) {
  with_stored_type(dtype, [&]<class Stored>(std::type_identity<Stored>) {
    SOFTLANE_UNROLL
    for (int i = 0; i < kCount; ++i)
      to[i] = cast<T>(device::load_global<Stored>(data + offsets[i]));
  });
}

template <class T>
SOFTLANE_INLINE void store(const cuda::Line& line, std::int64_t index, T value) {
  std::byte* const to = line.data + offset_of(line.axis, index);
  with_stored_type(line.dtype, [&]<class Stored>(std::type_identity<Stored>) {
    device::store_global(to, cast<Stored>(value));
  });
}

SOFTLANE_INLINE std::int64_t thread_number() {
  return std::int64_t{device::block_index()} * device::block_threads() + device::thread_index();
}

SOFTLANE_INLINE std::int64_t grid_threads() {
  return std::int64_t{device::grid_blocks()} * device::block_threads();
}

template <class T>
struct Map {
  using Arguments = MapArguments<T>;
  static constexpr int kBlocksPerMultiprocessor = 1;

  SOFTLANE_INLINE static void run(const Arguments& a) {
    const std::int64_t step = grid_threads();
    SOFTLANE_NO_UNROLL
    for (std::int64_t first = thread_number(); first < a.count; first += step * kMapElements) {
      T inputs[3][kMapElements];
      SOFTLANE_UNROLL
      for (int input = 0; input < 3; ++input) {
        const cuda::Line& line = a.inputs[input];
        std::int64_t offsets[kMapElements];
        SOFTLANE_UNROLL
        for (int i = 0; i < kMapElements; ++i) {
          // Past the end, a thread reads its own first element again.
          offsets[i] = offset_of(line.axis, first + i * step < a.count ? first + i * step : first);
          inputs[input][i] = a.numbers[input];
        }
        if (line.data != nullptr) load(line.data, line.dtype, offsets, inputs[input]);
      }
      SOFTLANE_NO_UNROLL
      for (int i = 0; i < kMapElements && first + i * step < a.count; ++i) {
        store(a.output, first + i * step,
              result(a, first + i * step, inputs[0][0], inputs[1][0], inputs[2][0]));
        // The values move down, as a run-time index would put them in local memory.
        SOFTLANE_UNROLL
        for (int k = 0; k < 3 * (kMapElements - 1); ++k)
          inputs[k % 3][k / 3] = inputs[k % 3][k / 3 + 1];
      }
    }
  }

  SOFTLANE_INLINE static T result(const Arguments& a, std::int64_t number, T x, T y, T z) {
    if (a.op >= MapOp::kRange)
      return generate(a.op, number, a.constants, [](auto turn) { return device::cos_pi(turn); });
    if constexpr (std::is_floating_point_v<T>) {
      if (a.op == MapOp::kSigmoid) return 1 / (1 + std::exp(-x));
      if (a.op == MapOp::kTanh) return std::tanh(x);
      if (a.op == MapOp::kExp) return std::exp(x);
      if (a.op == MapOp::kLog) return std::log(x);
    }
    with_op<MapOp::kCopy, MapOp::kAdamStep>(
        a.op, [&](auto known) { x = apply<decltype(known)::value>(x, y, z, a.constants.k); });
    return x;
  }
};

template <class T>
struct Reduce {
  using Arguments = ReduceArguments;
  static constexpr int kBlocksPerMultiprocessor = 1;

  SOFTLANE_INLINE static void run(const Arguments& a) {
    cuda::Team team(a.team, 1);
    const int parts = a.joins ? 1 : a.parts;
    const std::int64_t tasks = a.rows * parts;
    auto* const partials = reinterpret_cast<Partial<T>*>(a.partials);
    // By the block's first task, so that all of its threads go round together.
    const int place = device::thread_index() / a.team;
    SOFTLANE_NO_UNROLL
    for (std::int64_t task = team.number(); task - place < tasks; task += grid_threads() / a.team) {
      const std::int64_t row = task % a.rows;
      Partial<T> partial;
      if (task < tasks && a.joins) {
        for (int part = team.rank(); part < a.parts; part += a.team) {
          join(a.op, partial, device::load_global<Partial<T>>(partials + part * a.rows + row));
        }
      } else if (task < tasks) {
        partial =
            gather(a, row, task / a.rows * a.team + team.rank(), std::int64_t{parts} * a.team);
      }
      team.reduce(partial, [&](Partial<T>& x, const Partial<T>& y) { join(a.op, x, y); });
      if (task >= tasks || !team.is_leader()) continue;
      if (parts > 1) {
        device::store_global(partials + task, partial);
        continue;
      }
      if constexpr (std::is_floating_point_v<T>) partial.value /= a.divisor;
      if (a.values.data != nullptr) store(a.values, row, partial.value);
      if (a.indices.data != nullptr) store(a.indices, row, partial.index);
    }
  }

  /// The classes first, first + step, and so on.
  SOFTLANE_INLINE static Partial<T> gather(const Arguments& a, std::int64_t row, std::int64_t first,
                                           std::int64_t step) {
    constexpr int kBatch = 4;
    const std::byte* const data = a.input.data + offset_of(a.input.rows, row);
    Partial<T> partial;
    SOFTLANE_NO_UNROLL
    for (; first < a.classes; first += kBatch * step) {
      std::int64_t offsets[kBatch];
      SOFTLANE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        offsets[i] =
            offset_of(a.input.classes, first + i * step < a.classes ? first + i * step : first);
      }
      T values[kBatch];
      load(data, a.input.dtype, offsets, values);
      SOFTLANE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * step < a.classes) join(a.op, partial, {values[i], first + i * step});
      }
    }
    return partial;
  }
};

struct MoveRows {
  using Arguments = MoveArguments;
  static constexpr int kBlocksPerMultiprocessor = 1;

  SOFTLANE_INLINE static void run(const Arguments& a) {
    SOFTLANE_NO_UNROLL
    for (std::int64_t at = thread_number(); at < a.count * a.row_size; at += grid_threads()) {
      const std::int64_t number = at / a.row_size;
      const std::int64_t i = at - number * a.row_size;
      std::byte* const indexed = a.indexed.data + offset_of(a.indexed.axis, i);
      with_stored_type(a.indexed.dtype, [&]<class T>(std::type_identity<T>) {
        move_element<T>(DeviceMemory(), a.move, a.rows, a.count, number, a.dense + i * sizeof(T),
                        a.row_size * sizeof(T), indexed);
      });
    }
  }
};

template <class T>
Kernels kernels_in() {
  return {device::entry<Map<T>>(), device::entry<Reduce<T>>(), device::entry<MoveRows>()};
}

Kernels find_kernels(DType dtype) {
  if (dtype == DType::kFloat64) return kernels_in<double>();
  return is_floating(dtype) ? kernels_in<float>() : kernels_in<std::int64_t>();
}

}  // namespace softlane::arrays::on_gpu
