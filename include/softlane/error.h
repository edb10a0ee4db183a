// The exceptions softlane throws. When one leaves an op, the op has written nothing.
#pragma once

#include <stdexcept>

namespace softlane {

/// The base of every exception softlane throws.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A dim or a label is out of range.
class IndexError : public Error {
 public:
  using Error::Error;
};

/// Shapes do not match, an option has a bad value, or an output overlaps another argument.
class ValueError : public Error {
 public:
  using Error::Error;
};

/// An argument has a dtype that the op does not take.
class TypeError : public Error {
 public:
  using Error::Error;
};

// PyTorch raises RuntimeError for the next two, and in Python they are that as well.

/// A tensor's shape or strides do not suit an operation.
class ShapeError : public ValueError {
 public:
  using ValueError::ValueError;
};

/// A tensor's dtype does not suit an operation.
class DTypeError : public TypeError {
 public:
  using TypeError::TypeError;
};

/// An argument is on a device that cannot be used.
class DeviceError : public Error {
 public:
  using Error::Error;
};

/// An allocation failed.
class MemoryError : public Error {
 public:
  using Error::Error;
};

}  // namespace softlane
