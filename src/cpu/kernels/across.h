// The geometry in which each lane holds a different row: short rows, and rows that interleave in
// memory. No lane idles and nothing is reduced horizontally.
//
// A block of a tile is loaded into a panel, one Chunk per class. The steps work there, in the
// compute type, so they need no tails and no variant per dtype or layout.
#pragma once

#include "cpu/kernels/fold.h"
#include "cpu/kernels/transfer.h"

namespace softlane::cpu::SOFTLANE_ISA {

template <class Real>
struct Panels {
  /// Kept values, and then the results, replace input 0.
  Chunk<Real>* input[2];
  const Real* class_weights;
};

/// The accessor of core/row_op.h for one class of every row.
template <class Real>
struct ClassAccess {
  using Value = Chunk<Real>;

  const Panels<Real>& panels;
  int index;

  SOFTLANE_INLINE Value input(int i) const { return panels.input[i][index]; }
  SOFTLANE_INLINE Value row(const Value& values) const { return values; }
  SOFTLANE_INLINE Value kept() const { return input(0); }
  SOFTLANE_INLINE Value class_weight() const { return Value(panels.class_weights[index]); }
  SOFTLANE_INLINE Value class_index() const { return Value(static_cast<Real>(index)); }
};

/// The accessor for one register of rows. Register i of a V is class first + i * ways.
template <class V>
struct WayAccess {
  using Value = V;
  using Real = typename V::Real;

  const Panels<Real>& panels;
  int part;
  std::ptrdiff_t first;
  std::ptrdiff_t ways;

  SOFTLANE_INLINE V input(int input) const {
    return V::generate(
        [&](int i) SOFTLANE_INLINE_LAMBDA { return panels.input[input][first + i * ways].part[part]; });
  }
  SOFTLANE_INLINE V row(const Chunk<Real>& values) const {
    return V::generate([&](int /*i*/) SOFTLANE_INLINE_LAMBDA { return values.part[part]; });
  }
  SOFTLANE_INLINE void keep(const V& x) const {
#pragma GCC unroll 4
    for (int i = 0; i < V::kRegisters; ++i) panels.input[0][first + i * ways].part[part] = x.part[i];
  }
  SOFTLANE_INLINE V class_weight() const {
    return V::generate([&](int i) SOFTLANE_INLINE_LAMBDA {
      return Vec<Real>(panels.class_weights[first + i * ways]).part[0];
    });
  }
};

template <class Op>
class Across {
  using R = RowVector<Op>;
  using Real = typename R::Real;
  using V = Vec<Real>;
  static constexpr core::OpTraits kTraits = Op::kTraits;

 public:
  Across(const Job& job, const Op& op, std::byte* buffers) : job_(job), op_(op), buffers_(buffers) {}

  /// Either step may be null.
  void step(const Block& block, ReduceStep<Op>* reduce, const StoreStep<Op>* store) const {
    std::byte* const last = buffers_ + (kTraits.inputs - 1) * job_.plan.buffer_bytes;
    const Panels<Real> panels{{reinterpret_cast<R*>(buffers_), reinterpret_cast<R*>(last)},
                              class_weights_of<Real>(job_, block)};
    if constexpr (kTraits.stores) {
      if (store != nullptr) {
        // For an op that keeps values, the walk has repeated the reduce step if it had to.
        const bool loaded = kTraits.keeps || (kTraits.sums > 0 && job_.plan.resident);
        if (!loaded) fill(panels, store->tile, block);
        run_store(panels, block, *store);
      }
    }
    if constexpr (kTraits.sums > 0) {
      if (reduce != nullptr) {
        fill(panels, reduce->tile, block);
        run_reduce(panels, block.classes, *reduce);
      }
    }
  }

 private:
  void fill(const Panels<Real>& panels, const Tile& tile, const Block& block) const {
    for (int i = 0; i < kTraits.inputs && tile.live != 0; ++i) {
      read_panel(job_.problem.inputs[i], tile, block, reinterpret_cast<Real*>(panels.input[i]));
    }
  }

  [[gnu::noinline]] void run_reduce(const Panels<Real> panels, int classes,
                                    ReduceStep<Op>& reduce) const {
    const Op op = op_;
    if constexpr (kTraits.shifts) {
      R max = panels.input[0][0];
      for (int c = 1; c < classes; ++c) max = maximum(max, panels.input[0][c]);
      reduce.shift = core::shift_for(max);
    }

    // The same terms in the same order as a sweep along each row would add: see Sums.
    const int ways = job_.plan.ways;
    const int chunked = classes & -(4 * ways);
    for (int part = 0; part < 4; ++part) {
      const bool has_rows = part * V::kSize < reduce.tile.rows && reduce.tile.live != 0;
      Wide<V> sums[kTraits.sums][V::kSize];
      V count(0);
      for (int way = 0; way < ways; ++way) {
        Sums<Op> partial(op);
        int c = has_rows ? way : classes;
        for (; c < chunked; c += 4 * ways) {
          op.gather(WayAccess<R>{panels, part, c, ways}, reduce.shift, partial);
        }
        for (; c < classes; c += ways) {
          op.gather(WayAccess<V>{panels, part, c, ways}, reduce.shift, partial);
        }
        for_each_sum(op, [&](int i) SOFTLANE_INLINE_LAMBDA { sums[i][way] = partial.sum(i); });
        count = count + partial.count();
      }
      for_each_sum(op, [&](int i) SOFTLANE_INLINE_LAMBDA {
        for (int width = ways; width > 1; width /= 2) {
          for (int way = 0; way < width; way += 2) sums[i][way / 2] = sums[i][way] + sums[i][way + 1];
        }
        set_part(reduce.totals.sum[i], part, sums[i][0]);
      });
      set_part(reduce.totals.count, part, count);
    }
  }

  [[gnu::noinline]] void run_store(const Panels<Real> panels, const Block& block,
                                   const StoreStep<Op>& store) const {
    const Op op = op_;
    const int classes = block.classes;
    R* const results = panels.input[0];
    for (int c = 0; c < classes; ++c) results[c] = op.output(ClassAccess<Real>{panels, c}, store.row);
    if (store.tile.live != store.tile.all()) {
      const auto live = store.tile.template live_lanes<R>();
      for (int c = 0; c < classes; ++c) results[c] = select(live, results[c], R(0));
    }
    write_panel(job_.problem.output, store.tile, block, reinterpret_cast<Real*>(results));
  }

  const Job& job_;
  const Op& op_;
  std::byte* buffers_;
};

}  // namespace softlane::cpu::SOFTLANE_ISA
