// Moves elements of any floating dtype and strides to and from scratch memory in the compute type.
#pragma once

#include "core/layout.h"
#include "cpu/kernels/tile.h"

namespace softlane::cpu::SOFTLANE_ISA {

/// Elements [first, first + count) along `axis`.
template <class Real>
void read_line(std::byte* data, DType dtype, const core::Axis& axis, std::int64_t first, int count,
               Real* line);
template <class Real>
void write_line(std::byte* data, DType dtype, const core::Axis& axis, std::int64_t first, int count,
                Real* line);

/// Takes the classes [first, first + count) of a row to or from scratch memory.
template <class Real, class Move>
SOFTLANE_INLINE void move_classes(Move move, const core::Matrix& matrix, int64_t row, int64_t first,
                                  int count, Real* line) {
  move(matrix.data + matrix.rows.offset(row), matrix.dtype, matrix.classes, first, count, line);
}

/// One value for each row of a tile.
template <class Real>
SOFTLANE_INLINE void read_rows(const core::Line& line, const Tile& tile, Quad<Real>& rows) {
  read_line(line.data, line.dtype, line.axis, tile.first, tile.rows,
            reinterpret_cast<Real*>(&rows));
}
template <class Real>
SOFTLANE_INLINE void write_rows(const core::Line& line, const Tile& tile, Quad<Real> rows) {
  write_line(line.data, line.dtype, line.axis, tile.first, tile.rows,
             reinterpret_cast<Real*>(&rows));
}

/// Scratch memory for a block of some rows. Class c of row r is at data[c * pitch + r].
template <class Real>
struct Panel {
  Real* data;
  std::ptrdiff_t pitch;
  std::int64_t first_row;
  int rows;
};

template <class Real>
void read_panel(const core::Matrix& matrix, const Block& block, const Panel<Real>& panel);
template <class Real>
void write_panel(const core::Matrix& matrix, const Block& block, const Panel<Real>& panel,
                 bool streaming);

}  // namespace softlane::cpu::SOFTLANE_ISA
