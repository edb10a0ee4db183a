// Applies an op's per-row formulas to the rows of a tile, and picks single rows' values out.
#pragma once

#include <new>

#include "cpu/kernels/tile.h"

namespace softlane::cpu::SOFTLANE_ISA {

/// A struct of per-row values, such as a Row or a Shift, is a series of Quads or of Vecs. This
/// calls `f(vec, quad)` for each value of two such structs.
template <class Real, class OfVecs, class OfQuads, class F>
SOFTLANE_INLINE void for_each_value([[maybe_unused]] OfVecs& vecs, [[maybe_unused]] OfQuads& quads,
                                    [[maybe_unused]] F&& f) {
  // NOLINTNEXTLINE(bugprone-sizeof-expression): the remainder is the flag that ends a Shift
  constexpr int kValues = sizeof(OfQuads) / sizeof(Quad<Real>);
  using Q = std::conditional_t<std::is_const_v<OfQuads>, const Quad<Real>, Quad<Real>>;
  [&]<int... I>(std::integer_sequence<int, I...>) SOFTLANE_INLINE_LAMBDA {
    (f(reinterpret_cast<Vec<Real>*>(&vecs)[I], reinterpret_cast<Q*>(&quads)[I]), ...);
  }
  (std::make_integer_sequence<int, kValues>());
}

/// The struct of Vecs in which each is `pick(quad)`.
template <class OfVecs, class Real, class OfQuads, class F>
SOFTLANE_INLINE OfVecs pick_values(const OfQuads& quads, F&& pick) {
  OfVecs vecs;
  for_each_value<Real>(vecs, quads,
                       [&](Vec<Real>& to, const Quad<Real>& from)
                           SOFTLANE_INLINE_LAMBDA { to = pick(from); });
  if constexpr (requires { vecs.shift; }) vecs.shift.has_offset = quads.shift.has_offset;
  if constexpr (requires { vecs.has_offset; }) vecs.has_offset = quads.has_offset;
  return vecs;
}

/// Every lane gets the values of one row.
template <class OfVecs, class Real, class OfQuads>
SOFTLANE_INLINE OfVecs values_of_row(const OfQuads& quads, std::ptrdiff_t lane) {
  return pick_values<OfVecs, Real>(quads, [lane](const Quad<Real>& x) SOFTLANE_INLINE_LAMBDA {
    return Vec<Real>(x.lane(lane));
  });
}

/// The values of one register of rows.
template <class OfVecs, class Real, class OfQuads>
SOFTLANE_INLINE OfVecs values_of_register(const OfQuads& quads, int part) {
  return pick_values<OfVecs, Real>(quads, [part](const Quad<Real>& x) SOFTLANE_INLINE_LAMBDA {
    return Vec<Real>(x.part[part]);
  });
}

template <class Real, class OfVecs, class OfQuads>
SOFTLANE_INLINE void set_register(OfQuads& quads, int part, OfVecs vecs) {
  for_each_value<Real>(vecs, quads,
                       [part](const Vec<Real>& from, Quad<Real>& to)
                           SOFTLANE_INLINE_LAMBDA { to.part[part] = from.part[0]; });
  if constexpr (requires { vecs.shift; }) {
    quads.shift.has_offset = vecs.shift.has_offset || (part > 0 && quads.shift.has_offset);
  }
  if constexpr (requires { vecs.has_offset; }) {
    quads.has_offset = vecs.has_offset || (part > 0 && quads.has_offset);
  }
}

template <class T>
inline constexpr std::type_identity<T> kType;

/// Copies the registers that hold `rows` rows.
template <class Real>
SOFTLANE_INLINE void copy_rows(const Quad<Real>& from, int rows, Quad<Real>& to) {
  to.part[0] = from.part[0];
  if (rows > kLanes<Real>) to = from;
}

/// Sets those registers of `result` that hold one of `rows` rows, each to `formula(op, values)`.
/// `values(kType<Own>, quads)` gives the formula that register of a struct of Quads.
template <class Op, class Result, class Formula>
SOFTLANE_INLINE void by_register(const Op& op, int rows, Result& result, Formula&& formula) {
  using Real = typename RowVector<Op>::Real;
  for (int i = 0; i * kLanes<Real> < rows; ++i) {
    const auto values =
        [i]<class Own>(std::type_identity<Own>, const auto& quads)
            SOFTLANE_INLINE_LAMBDA { return values_of_register<Own, Real>(quads, i); };
    set_register<Real>(result, i, formula(on_one_register(op), values));
  }
}

struct AllRegisters {
  template <class Own, class OfQuads>
  SOFTLANE_INLINE const OfQuads& operator()(Own /*type*/, const OfQuads& quads) const {
    return quads;  // NOLINT(bugprone-return-const-ref-from-parameter): formulas pass no temporary
  }
};

/// Like by_register(), but many short rows go four registers at once, whose chains of arithmetic
/// overlap.
template <class Op, class Result, class Formula>
SOFTLANE_INLINE void for_rows(const Op& op, int rows, Result& result, Formula&& formula) {
  if constexpr (kSpecializes<Op>) {
    if (rows > kLanes<typename RowVector<Op>::Real>) {
      // In place: a result may be many cache lines.
      new (&result) Result(formula(op, AllRegisters()));
      return;
    }
  }
  by_register(op, rows, result, formula);
}

}  // namespace softlane::cpu::SOFTLANE_ISA
