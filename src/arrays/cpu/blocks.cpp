// Plain loops that the compiler turns into vector code, but for exp and log.
#include "arrays/cpu/blocks.h"

#include "core/exp.h"
#include "core/log1p.h"
#include "cpu/simd/memory.h"

namespace softlane::cpu::SOFTLANE_ISA {
namespace {

using arrays::cast;
using arrays::MapOp;
using arrays::Partial;
using arrays::ReduceOp;
using core::load_unaligned;
using core::store_unaligned;

/// exp(x) over the whole range of the type. The last step scales by 2^16 or 2^-64, so that the
/// exponent before it is that of a normal number.
template <class V>
SOFTLANE_INLINE V full_exp(const V& x) {
  using C = core::Constants<typename V::Real>;
  const auto is_negative = less(x, V(0));
  const V shift = select(is_negative, V(-64), V(16));
  const V limit = (shift + V(C::kBias)) * V(C::kLn2Hi);
  const V floor = (shift - V(C::kBias)) * V(C::kLn2Hi + C::kLn2Lo);
  return core::scaled_exp(minimum(limit, x), V(C::kRounder + C::kBias) - shift, floor) *
         select(is_negative, V(0x1p-64), V(0x1p16));
}

/// log(x) = k ln 2 + log(1 + f), for x = 2^k (1 + f).
template <class V>
SOFTLANE_INLINE V full_log(const V& x) {
  using C = core::Constants<typename V::Real>;
  // First away from the ends of the range, where the exponent field would not tell k.
  const auto is_tiny = less(x, V(0x1p-60));
  const auto is_huge = less(V(0x1p60), x);
  const V scaled = x * select(is_tiny, V(0x1p64), select(is_huge, V(0x1p-64), V(1)));
  const V biased(C::kRounder + C::kBias);
  const V own = exponent_to_low_bits(scaled * V(C::kSqrt2)) - biased;
  const V f = mul_add(scaled, low_bits_to_exponent(biased - own), V(-1));
  const V k = own + select(is_tiny, V(-64), select(is_huge, V(64), V(0)));
  const V result = mul_add(k, V(C::kLn2Hi), f + mul_add(k, V(C::kLn2Lo), core::log1p_parts(f).correction));
  const V otherwise = select(equal(x, V(0)), -core::infinity<V>(), select(less(x, V(0)), core::not_a_number<V>(), x));
  return select(both(less(V(0), x), less(x, core::infinity<V>())), result, otherwise);
}

template <class T, class F>
SOFTLANE_INLINE void map_vectors(const T* from, int count, T* to, F f) {
  using V = Vec<T>;
  int i = 0;
  for (; i + V::kSize <= count; i += V::kSize) store<T>(to + i, f(load<T, V>(from + i)));
  if (i == count) return;
  const V last = load_first<T>(reinterpret_cast<const std::byte*>(from + i), count - i);
  store_first<T>(reinterpret_cast<std::byte*>(to + i), f(last), count - i);
}

template <class T>
void load_block(DType dtype, const std::byte* from, std::ptrdiff_t stride, int count, T* to) {
  arrays::with_stored_type(dtype, [&]<class Stored>(std::type_identity<Stored>) {
    const auto loop = [from, count, to](int i, std::ptrdiff_t step) SOFTLANE_INLINE_LAMBDA {
      for (; i < count; ++i) to[i] = cast<T>(load_unaligned<Stored>(from + i * step));
    };
    int done = 0;
    if (stride == 0) return loop(0, 0);
    if (stride != sizeof(Stored)) return loop(0, stride);
    if constexpr (core::Half<Stored> && std::is_same_v<T, float>) {
      for (; done + kLanes<T> <= count; done += kLanes<T>) {
        store<T>(to + done, load<Stored, Vec<T>>(from + done * stride));
      }
    }
    loop(done, sizeof(Stored));
  });
}

template <class T>
void store_block(DType dtype, const T* from, int count, std::byte* to, std::ptrdiff_t stride) {
  arrays::with_stored_type(dtype, [&]<class Stored>(std::type_identity<Stored>) {
    const auto loop = [from, count, to](int i, std::ptrdiff_t step) SOFTLANE_INLINE_LAMBDA {
      for (; i < count; ++i) {
        const auto element = cast<Stored>(from[i]);
        if constexpr (std::is_class_v<Stored>) {
          store_unaligned(to + i * step, element.bits);
        } else {
          store_unaligned(to + i * step, element);
        }
      }
    };
    int done = 0;
    if (stride != sizeof(Stored)) return loop(0, stride);
    if constexpr (std::is_same_v<Stored, Float16> && std::is_same_v<T, float>) {
      for (; done + Chunk<T>::kSize <= count; done += Chunk<T>::kSize) {
        store<Stored>(to + done * stride, load<T, Chunk<T>>(from + done));
      }
    }
    loop(done, sizeof(Stored));
  });
}

template <class T>
void map_block(MapOp op, const T* const* inputs, const arrays::MapConstants<T>& constants, int count,
               T* to) {
  const T* const a = inputs[0];
  const T* const b = inputs[1];
  const T* const c = inputs[2];
  if constexpr (std::is_floating_point_v<T>) {
    if (op == MapOp::kExp) {
      return map_vectors(a, count, to, [](const Vec<T>& x) SOFTLANE_INLINE_LAMBDA { return full_exp(x); });
    }
    if (op == MapOp::kLog) {
      return map_vectors(a, count, to, [](const Vec<T>& x) SOFTLANE_INLINE_LAMBDA { return full_log(x); });
    }
  }
  arrays::with_op<MapOp::kCopy, MapOp::kAdamStep>(op, [&](auto known) SOFTLANE_INLINE_LAMBDA {
    const T k[3] = {constants.k[0], constants.k[1], constants.k[2]};
#pragma omp simd
    for (int i = 0; i < count; ++i) to[i] = arrays::apply<known.value>(a[i], b[i], c[i], k);
  });
}

/// Calls `f` with an op that the compiler knows.
template <class F>
SOFTLANE_INLINE auto with_extreme(ReduceOp op, F f) {
  return op == ReduceOp::kMax ? f(ReduceOp::kMax) : f(ReduceOp::kMin);
}

/// Folds the values into kWays running results, and then those. `count` is kWays or more.
template <class Result, int kWays, class T, class F>
SOFTLANE_INLINE Result fold(const T* from, int count, F f) {
  if (count < kWays) {
    Result result = from[0];
    for (int i = 1; i < count; ++i) result = f(result, from[i]);
    return result;
  }
  Result ways[kWays];
  for (int way = 0; way < kWays; ++way) ways[way] = from[way];
  int i = kWays;
  for (; i + kWays <= count; i += kWays) {
#pragma omp simd
    for (int way = 0; way < kWays; ++way) ways[way] = f(ways[way], from[i + way]);
  }
  for (int way = 0; way < count - i; ++way) ways[way] = f(ways[way], from[i + way]);
#pragma GCC unroll 8
  for (int half = kWays / 2; half > 0; half /= 2) {
    for (int way = 0; way < half; ++way) ways[way] = f(ways[way], ways[way + half]);
  }
  return ways[0];
}

template <class T>
Partial<T> reduce_block(ReduceOp op, const T* from, int count) {
  using Value = typename Partial<T>::Value;
  // The same on every instruction set, so that sums are.
  constexpr int kWays = 32;
  if (op == ReduceOp::kSum) {
    return {fold<Value, kWays>(from, count, [](Value a, Value b) SOFTLANE_INLINE_LAMBDA { return arrays::plus(a, b); })};
  }
  return {with_extreme(op, [&](ReduceOp known) SOFTLANE_INLINE_LAMBDA {
    return fold<T, kWays>(from, count, [known](T best, T x) SOFTLANE_INLINE_LAMBDA {
      return arrays::beats(known, x, best) ? x : best;
    });
  })};
}

template <class T>
void add_rows(const T* from, int count, typename Partial<T>::Value* sums) {
#pragma omp simd
  for (int i = 0; i < count; ++i) sums[i] = arrays::plus<typename Partial<T>::Value>(sums[i], from[i]);
}

template <class T>
void compare_rows(ReduceOp op, const T* from, int count, int index, T* best, int* indices) {
  with_extreme(op, [&](ReduceOp known) SOFTLANE_INLINE_LAMBDA {
#pragma omp simd
    for (int i = 0; i < count; ++i) {
      const T x = from[i];
      const T earlier = best[i];
      const bool wins = arrays::beats(known, x, earlier);
      // As arithmetic: a choice would become a masked store, which is slow on AMD processors.
      indices[i] += (index - indices[i]) & -static_cast<int>(wins);
      best[i] = wins ? x : earlier;
    }
  });
}

template <class T>
constexpr arrays::on_cpu::BlockLoops<T> kLoops{load_block<T>,   store_block<T>, map_block<T>,
                                               reduce_block<T>, add_rows<T>,    compare_rows<T>};

}  // namespace

extern const arrays::on_cpu::AllBlockLoops kBlockLoops{kLoops<float>, kLoops<double>, kLoops<std::int64_t>};

}  // namespace softlane::cpu::SOFTLANE_ISA
