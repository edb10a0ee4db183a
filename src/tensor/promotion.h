// The shape, dtype and device of a result, by PyTorch's rules.
#pragma once

#include "tensor/graph.h"

namespace softlane::detail {

/// 0 for bool, 1 for int64 and 2 for the floating types.
int kind_of(DType dtype);

/// The dtype of a tensor that is made from the operand alone.
DType dtype_alone(const Operand& x);

/// The dtype of a result that need not be an integer.
DType floating_for(const Tensor& x);

void refuse_bool(std::string_view name, const Tensor& x);

DType promoted(const Operand& a, const Operand& b);

Dims broadcast_shape(std::string_view op, const Dims& a, const Dims& b);

/// Throws unless the two are on one device. With `takes_numbers`, a 0-D tensor on the CPU may go
/// with any.
Device common_device(std::string_view op, std::string_view a_name, const Tensor& a,
                     std::string_view b_name, const Tensor& b, bool takes_numbers);

/// Of an operand with one element.
arrays::Number number_of(const Operand& x);

/// Throws unless `value` is 0-D and, if it is a number, within the range of `dtype`.
void check_fill(std::string_view op, const Operand& value, DType dtype);

}  // namespace softlane::detail
