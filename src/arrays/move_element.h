// One element's part in a gather or a scatter, on either back end.
#pragma once

#include "arrays/formulas.h"

namespace softlane::arrays {

enum class Move : std::uint8_t { kGather, kScatter, kScatterAdd };

/// Row `row` of a dense array belongs at byte `offset` of another.
struct Placed {
  std::int64_t offset;
  std::int64_t row;
};

/// `memory` has read<T>(address) and write(address, value). `dense` and `indexed` point at the
/// element's place in row 0 and at offset 0. The first of the rows that share an offset does the
/// work of all, so a scatter needs no atomics, and its last row wins.
template <class T, class Memory>
SOFTLANE_INLINE void move_element(const Memory& memory, Move move, const Placed* rows,
                                  std::int64_t count, std::int64_t number, std::byte* dense,
                                  std::int64_t row_bytes, std::byte* indexed) {
  const auto placed = [&](std::int64_t i)
                          SOFTLANE_INLINE_LAMBDA { return memory.template read<Placed>(rows + i); };
  const Placed own = placed(number);
  if (move == Move::kGather) {
    return memory.write(dense + own.row * row_bytes, memory.template read<T>(indexed + own.offset));
  }
  if (number > 0 && placed(number - 1).offset == own.offset) return;
  T value{};
  double sum = 0;
  for (std::int64_t i = number; i < count && placed(i).offset == own.offset; ++i) {
    value = memory.template read<T>(dense + placed(i).row * row_bytes);
    sum += cast<double>(value);
  }
  memory.write(indexed + own.offset, move == Move::kScatter ? value : cast<T>(sum));
}

}  // namespace softlane::arrays
