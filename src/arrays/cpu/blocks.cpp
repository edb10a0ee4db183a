// Plain loops that the compiler turns into vector code, but for exp and log.
#include "arrays/cpu/blocks.h"

#include "core/exp.h"
#include "core/load_step.h"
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
  const V result =
      mul_add(k, V(C::kLn2Hi), f + mul_add(k, V(C::kLn2Lo), core::log1p_parts(f).correction));
  const V otherwise = select(equal(x, V(0)), -core::infinity<V>(),
                             select(less(x, V(0)), core::not_a_number<V>(), x));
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
    if (stride != sizeof(Stored)) {
#pragma GCC unroll 8
      for (int i = 0; i < count; ++i) to[i] = cast<T>(load_unaligned<Stored>(from + i * stride));
      return;
    }
    if constexpr (core::Half<Stored> && std::is_same_v<T, float>) {
      for (; done + Quad<T>::kSize <= count; done += Quad<T>::kSize) {
        prefetch<Quad<T>::kSize * sizeof(Stored)>(from + done * stride, 4096);
        store<T>(to + done, load<Stored, Quad<T>>(from + done * stride));
      }
    }
    loop(done, sizeof(Stored));
  });
}

/// What store<BFloat16>, which rounds ties away from zero, rounds as `x` should be with ties to
/// even.
template <class V>
SOFTLANE_INLINE V for_even_ties(const V& x) {
  const V nudged = V::generate([&](int i) SOFTLANE_INLINE_LAMBDA {
    const auto bits = V::to_bits(x.part[i]);
    return V::from_bits(bits - 1 + (bits >> 16U & 1U));
  });
  return select(equal(x, x), nudged, core::not_a_number<V>());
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
    if constexpr (core::Half<Stored> && std::is_same_v<T, float>) {
      for (; done + Quad<T>::kSize <= count; done += Quad<T>::kSize) {
        prefetch<Quad<T>::kSize * sizeof(Stored)>(to + done * stride, 4096);
        auto x = load<T, Quad<T>>(from + done);
        if constexpr (std::is_same_v<Stored, BFloat16>) x = for_even_ties(x);
        store<Stored>(to + done * stride, x);
      }
    }
    loop(done, sizeof(Stored));
  });
}

template <class T>
void map_block(MapOp op, const T* const* inputs, const arrays::MapConstants<T>& constants,
               int count, T* to) {
  const T* const a = inputs[0];
  const T* const b = inputs[1];
  const T* const c = inputs[2];
  if constexpr (std::is_floating_point_v<T>) {
    if (op == MapOp::kExp) {
      return map_vectors(a, count, to,
                         [](const Vec<T>& x) SOFTLANE_INLINE_LAMBDA { return full_exp(x); });
    }
    if (op == MapOp::kSigmoid) {
      return map_vectors(a, count, to, [](const Vec<T>& x) SOFTLANE_INLINE_LAMBDA {
        return Vec<T>(1) / (Vec<T>(1) + full_exp(-x));
      });
    }
    if (op == MapOp::kTanh) {
      return map_vectors(a, count, to, [](const Vec<T>& x) SOFTLANE_INLINE_LAMBDA {
        // Tiny numbers are their own tangents, denormal ones too.
        return select(less(magnitude(x), Vec<T>(0x1p-30)), x, core::hyperbolic_tangent(x));
      });
    }
    if (op == MapOp::kLog) {
      return map_vectors(a, count, to,
                         [](const Vec<T>& x) SOFTLANE_INLINE_LAMBDA { return full_log(x); });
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

/// Folds the values into kAccumulators running results, and then those.
template <class Result, int kAccumulators, class T, class F>
SOFTLANE_INLINE Result fold(const T* from, int count, F f) {
  if (count < kAccumulators) {
    Result result = from[0];
    for (int i = 1; i < count; ++i) result = f(result, from[i]);
    return result;
  }
  Result accumulators[kAccumulators];
  for (int accumulator = 0; accumulator < kAccumulators; ++accumulator)
    accumulators[accumulator] = from[accumulator];
  int i = kAccumulators;
  for (; i + kAccumulators <= count; i += kAccumulators) {
    // The hardware's own prefetching stops at the end of each page.
    prefetch<kAccumulators * sizeof(T)>(from + i, 2048);
#pragma omp simd
    for (int accumulator = 0; accumulator < kAccumulators; ++accumulator)
      accumulators[accumulator] = f(accumulators[accumulator], from[i + accumulator]);
  }
  for (int accumulator = 0; accumulator < count - i; ++accumulator)
    accumulators[accumulator] = f(accumulators[accumulator], from[i + accumulator]);
#pragma GCC unroll 8
  for (int half = kAccumulators / 2; half > 0; half /= 2) {
    for (int accumulator = 0; accumulator < half; ++accumulator)
      accumulators[accumulator] = f(accumulators[accumulator], accumulators[accumulator + half]);
  }
  return accumulators[0];
}

template <class T>
Partial<T> reduce_block(ReduceOp op, const T* from, int count) {
  using Value = typename Partial<T>::Value;
  constexpr int kAccumulators = 32;
  if (op == ReduceOp::kSum) {
    return {fold<Value, kAccumulators>(
        from, count, [](Value a, Value b) SOFTLANE_INLINE_LAMBDA { return arrays::plus(a, b); })};
  }
  return {with_extreme(op, [&](ReduceOp known) SOFTLANE_INLINE_LAMBDA {
    return fold<T, kAccumulators>(from, count, [known](T best, T x) SOFTLANE_INLINE_LAMBDA {
      return arrays::beats(known, x, best) ? x : best;
    });
  })};
}

/// Converts and folds in one pass. A float has bits to spare for the sum of a few dozen halves.
template <class T>
Partial<T> reduce_halves(ReduceOp op, DType dtype, const std::byte* from, int count) {
  using V = Quad<float>;
  const auto fold_halves = [&]<class Stored>(Stored /*type*/, auto f) SOFTLANE_INLINE_LAMBDA {
    V result = load<Stored, V>(from);
    for (int i = V::kSize; i < count; i += V::kSize) {
      prefetch<V::kSize * sizeof(Stored)>(from + i * sizeof(Stored), 2048);
      result = f(result, load<Stored, V>(from + i * sizeof(Stored)));
    }
    return result;
  };
  const auto fold_with = [&](auto f) SOFTLANE_INLINE_LAMBDA {
    return dtype == DType::kFloat16 ? fold_halves(Float16{}, f) : fold_halves(BFloat16{}, f);
  };
  const auto add = [](const V& a, const V& b) SOFTLANE_INLINE_LAMBDA { return a + b; };
  const auto larger = [](const V& a, const V& b)
                          SOFTLANE_INLINE_LAMBDA { return select(equal(b, b), maximum(b, a), b); };
  const auto smaller = [](const V& a, const V& b)
                           SOFTLANE_INLINE_LAMBDA { return select(equal(b, b), minimum(b, a), b); };
  float lanes[V::kSize];
  store<float>(lanes, op == ReduceOp::kSum   ? fold_with(add)
                      : op == ReduceOp::kMax ? fold_with(larger)
                                             : fold_with(smaller));
  return {static_cast<typename Partial<T>::Value>(reduce_block(op, lanes, V::kSize).value)};
}

template <class T>
void sum_each(const T* from, int classes, int count, Partial<T>* sums) {
  using Value = typename Partial<T>::Value;
  // Four rows at a time, the last of them twice if need be, so that their additions overlap.
  for (int row = 0; row < count; row += 4) {
    const auto row_of = [&](int i) SOFTLANE_INLINE_LAMBDA {
      return row + i < count ? row + i : count - 1;
    };
    prefetch<256>(from + row * classes, 2048);
    Value own[4] = {};
    for (int c = 0; c < classes; ++c) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i)
        own[i] = arrays::plus<Value>(own[i], from[row_of(i) * classes + c]);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) sums[row_of(i)].value = own[i];
  }
}

template <class T>
void add_rows(const T* from, int count, typename Partial<T>::Value* sums) {
#pragma omp simd
  for (int i = 0; i < count; ++i)
    sums[i] = arrays::plus<typename Partial<T>::Value>(sums[i], from[i]);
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
constexpr arrays::on_cpu::BlockLoops<T> kLoops{load_block<T>,   store_block<T>,   map_block<T>,
                                               reduce_block<T>, reduce_halves<T>, sum_each<T>,
                                               add_rows<T>,     compare_rows<T>};

}  // namespace

extern const arrays::on_cpu::AllBlockLoops kBlockLoops{kLoops<float>, kLoops<double>,
                                                       kLoops<std::int64_t>};

}  // namespace softlane::cpu::SOFTLANE_ISA
