// Calls into ONNX Runtime, and the passage of errors in both directions.
#pragma once

#include <memory>
#include <string>

#include "abi.h"
#include "softlane/error.h"

namespace softlane::ort {

class Api {
 public:
  explicit Api(const OrtApi* table) : table_(table) {}

  template <class Signature>
  Signature* operator[](abi::Entry<Signature> entry) const {
    return reinterpret_cast<Signature* const*>(table_)[entry.index];
  }

  /// Throws if the call fails.
  template <class Signature, class... Arguments>
  void check(abi::Entry<Signature> entry, Arguments... arguments) const {
    const abi::Status status = (*this)[entry](arguments...);
    if (status == nullptr) return;
    const std::unique_ptr<OrtStatus, void (*)(OrtStatus*)> owner(status,
                                                                 (*this)[abi::ReleaseStatus]);
    throw Error(std::string("softlane: ONNX Runtime says: ") +
                (*this)[abi::GetErrorMessage](status));
  }

  /// For a call whose last argument is its result.
  template <class Result, class Signature, class... Arguments>
  Result get(abi::Entry<Signature> entry, Arguments... arguments) const {
    Result result{};
    check(entry, arguments..., &result);
    return result;
  }

  template <class Signature, class... Arguments>
  bool succeeds(abi::Entry<Signature> entry, Arguments... arguments) const {
    const abi::Status status = (*this)[entry](arguments...);
    if (status != nullptr) (*this)[abi::ReleaseStatus](status);
    return status == nullptr;
  }

  auto own(abi::TensorInfo* info) const {
    return std::unique_ptr<abi::TensorInfo, void (*)(abi::TensorInfo*)>(
        info, (*this)[abi::ReleaseTensorTypeAndShapeInfo]);
  }

  /// Runs `f`, and returns what it throws as a status.
  template <class F>
  abi::Status guard(F&& f) const noexcept {
    try {
      f();
      return nullptr;
    } catch (const std::exception& error) {
      const bool is_bad_input =
          is<ValueError>(error) || is<IndexError>(error) || is<TypeError>(error);
      return (*this)[abi::CreateStatus](is_bad_input ? abi::kInvalidArgument : abi::kFail,
                                        error.what());
    } catch (...) {
      return (*this)[abi::CreateStatus](abi::kFail, "softlane: an unknown exception");
    }
  }

 private:
  template <class E>
  static bool is(const std::exception& error) {
    return dynamic_cast<const E*>(&error) != nullptr;
  }

  const OrtApi* table_;
};

}  // namespace softlane::ort
