#include "array.h"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <nanobind/stl/string_view.h>
#include <numpy/arrayobject.h>

#include <array>
#include <memory>

#include "core/layout.h"
#include "core/message.h"
#include "core/os.h"
#include "cpu/block_cache.h"

namespace softlane::python {

namespace {

using core::fail;
using cpu::kCachedFromBytes;
using Code = nb::dlpack::dtype_code;

/// The DType of each DLPack type code, by log2 of the size in bytes.
constexpr std::array<std::pair<Code, std::array<std::optional<DType>, 4>>, 5> kDTypes = {{
    {Code::Float, {std::nullopt, DType::kFloat16, DType::kFloat32, DType::kFloat64}},
    {Code::Int, {DType::kInt8, DType::kInt16, DType::kInt32, DType::kInt64}},
    {Code::UInt, {DType::kUInt8, DType::kUInt16, DType::kUInt32, DType::kUInt64}},
    {Code::Bfloat, {std::nullopt, DType::kBFloat16, std::nullopt, std::nullopt}},
    {Code::Bool, {DType::kBool, std::nullopt, std::nullopt, std::nullopt}},
}};

std::optional<DType> find_dtype(Code code, std::size_t bytes, Role role) {
  for (const auto& [listed, by_size] : kDTypes) {
    if (listed != code || !std::has_single_bit(bytes) || bytes > 8) continue;
    const std::optional<DType> dtype = by_size[std::countr_zero(bytes)];
    const bool is_label = role == Role::kTarget && dtype != DType::kBool;
    const bool takes_all = role == Role::kTensor || role == Role::kMask;
    if (dtype && (takes_all || is_label || is_floating(*dtype))) return dtype;
  }
  return std::nullopt;
}

Code code_of(PyArrayObject* array) {
  if (PyArray_ISFLOAT(array)) return Code::Float;
  if (PyArray_ISBOOL(array)) return Code::Bool;
  if (PyArray_ISSIGNED(array)) return Code::Int;
  if (PyArray_ISUNSIGNED(array)) return Code::UInt;
  // To make a type's name takes as long as a small call.
  static nb::handle bfloat16;
  const nb::handle type = reinterpret_cast<PyObject*>(PyArray_DESCR(array)->typeobj);
  if (!type.is(bfloat16) && std::string_view(nb::type_name(type).c_str()).ends_with("bfloat16")) {
    bfloat16 = type.inc_ref();
  }
  return type.is(bfloat16) ? Code::Bfloat : Code::Complex;
}

PyArrayObject* as_array(nb::handle object) {
  return reinterpret_cast<PyArrayObject*>(object.ptr());
}

/// A new reference. An array that only holds memory for another library needs no real bfloat16.
PyArray_Descr* new_descriptor(std::string_view op, DType dtype, bool only_memory) {
  if (dtype == DType::kBool) return PyArray_DescrFromType(NPY_BOOL);
  if (dtype == DType::kInt64) return PyArray_DescrFromType(NPY_INT64);
  if (dtype == DType::kFloat32) return PyArray_DescrFromType(NPY_FLOAT32);
  if (dtype == DType::kFloat64) return PyArray_DescrFromType(NPY_FLOAT64);
  if (dtype == DType::kFloat16 || only_memory) return PyArray_DescrFromType(NPY_FLOAT16);
  static const nb::handle bfloat16 = interop().attr("numpy_bfloat16")(op).release();
  return reinterpret_cast<PyArray_Descr*>(bfloat16.inc_ref().ptr());
}

/// The functions for tracemalloc are not in the stable ABI.
template <class... Arguments>
auto tracemalloc_function(const char* name) {
  return reinterpret_cast<int (*)(unsigned, std::uintptr_t, Arguments...)>(
      os::find_loaded(nullptr, name));
}

/// An object that owns `bytes` bytes from the cache of blocks, and their address.
std::pair<nb::object, void*> cached_memory(std::string_view op, std::size_t bytes,
                                           const void* input) {
  constexpr unsigned kNumpyTraceDomain = 389047;
  static const auto track = tracemalloc_function<std::size_t>("PyTraceMalloc_Track");
  static const auto untrack = tracemalloc_function<>("PyTraceMalloc_Untrack");
  auto block = std::make_unique<cpu::ResultBlock>(op, bytes, input);
  void* const data = block->data();
  if (track != nullptr) track(kNumpyTraceDomain, reinterpret_cast<std::uintptr_t>(data), bytes);
  const auto release = [](void* pointer) noexcept {
    const std::unique_ptr<cpu::ResultBlock> owned(static_cast<cpu::ResultBlock*>(pointer));
    if (untrack != nullptr)
      untrack(kNumpyTraceDomain, reinterpret_cast<std::uintptr_t>(owned->data()));
  };
  return {nb::capsule(block.release(), release), data};
}

}  // namespace

void import_numpy() {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
}

std::optional<MutableView> view_of(std::string_view op, std::string_view name,
                                   const nb::dlpack::dltensor& array, Role role) {
  const std::optional<DType> dtype =
      find_dtype(static_cast<Code>(array.dtype.code), array.dtype.bits / 8, role);
  if (!dtype || array.dtype.lanes != 1 || array.dtype.bits % 8 != 0) return std::nullopt;
  const std::size_t rank = array.ndim;
  if (rank > kMaxRank) {
    fail<ValueError>(op, name, " has rank ", rank, ", but the most accepted is ", kMaxRank);
  }
  const bool is_on_gpu = array.device.device_type == nb::device::cuda::value ||
                         array.device.device_type == nb::device::cuda_managed::value;
  return MutableView(static_cast<std::byte*>(array.data) + array.byte_offset, *dtype,
                     Dims(std::span(array.shape, rank)),
                     Dims(std::span(array.strides, array.strides != nullptr ? rank : 0)),
                     is_on_gpu ? Device{DeviceType::kCuda, array.device.device_id} : Device{});
}

std::optional<MutableView> view_of(std::string_view op, std::string_view name,
                                   const nb::ndarray<nb::ro>& array, Role role) {
  return view_of(op, name,
                 {const_cast<void*>(array.data()),
                  {array.device_type(), array.device_id()},
                  static_cast<std::int32_t>(array.ndim()),
                  array.dtype(),
                  const_cast<std::int64_t*>(array.shape_ptr()),
                  const_cast<std::int64_t*>(array.stride_ptr())},
                 role);
}

nb::object export_view(const MutableView& view, nb::handle owner, bool is_read_only) {
  std::array<std::size_t, kMaxRank> shape{};
  std::copy(view.shape().begin(), view.shape().end(), shape.begin());
  const auto lists_it = [&](const auto& row) {
    return std::count(row.second.begin(), row.second.end(), view.dtype()) > 0;
  };
  const nb::dlpack::dtype dtype{
      static_cast<std::uint8_t>(std::find_if(kDTypes.begin(), kDTypes.end(), lists_it)->first),
      static_cast<std::uint8_t>(8 * size_of(view.dtype())), 1};
  const int device =
      view.device().type == DeviceType::kCuda ? nb::device::cuda::value : nb::device::cpu::value;
  const auto as = [&]<class Exported>(std::type_identity<Exported>) {
    return nb::cast(Exported(view.data(), view.rank(), shape.data(), owner, view.strides().begin(),
                             dtype, device, view.device().index));
  };
  return is_read_only ? as(std::type_identity<nb::ndarray<nb::array_api, nb::ro>>())
                      : as(std::type_identity<nb::ndarray<nb::array_api>>());
}

Array::Array(Call& call, std::string_view name, nb::handle object, Role role) {
  const std::string_view op = call.op();
  if (role == Role::kOut) out_ = nb::borrow(object);
  if (PyArray_CheckExact(object.ptr()) && borrow_numpy(object, role)) return;
  const nb::module_ helper = interop();
  const nb::object place = helper.attr("locate")(op, name, object, role == Role::kOut);
  if (!place.is_none()) {
    foreign_ = object;
    const int gpu = nb::cast<int>(place);
    if (gpu >= 0) {
      borrow_from_gpu(call, name, object, gpu, role);
      return;
    }
    const nb::object source = role == Role::kOut
                                  ? helper.attr("capsule_of")(op, name, object, nb::none())
                                  : nb::borrow(object);
    if (borrow_dlpack(op, name, source, role)) return;
  }
  const nb::object array = role == Role::kOut ? helper.attr("writable_numpy")(op, object)
                           : role == Role::kMask
                               ? helper.attr("to_mask")(op, name, object)
                               : helper.attr("to_numpy")(op, name, object, role == Role::kTarget);
  if (!borrow_numpy(array, role)) fail<TypeError>(op, name, " could not be read as an array");
}

bool Array::borrow_numpy(nb::handle object, Role role) {
  PyArrayObject* const array = as_array(object);
  const npy_intp size = PyArray_ITEMSIZE(array);
  const std::optional<DType> dtype = find_dtype(code_of(array), size, role);
  if (!dtype || PyArray_ISBYTESWAPPED(array)) return false;
  if (role == Role::kOut && !PyArray_ISWRITEABLE(array)) return false;
  Dims shape;
  Dims strides;
  for (int d = 0; d < PyArray_NDIM(array); ++d) {
    const npy_intp stride = PyArray_STRIDE(array, d);
    if ((stride & (size - 1)) != 0) return false;
    shape.push_back(PyArray_DIM(array, d));
    strides.push_back(stride >> std::countr_zero(static_cast<std::size_t>(size)));
  }
  view_.emplace(PyArray_DATA(array), *dtype, shape, strides);
  owner_ = nb::borrow(object);
  return true;
}

bool Array::borrow_dlpack(std::string_view op, std::string_view name, nb::handle object,
                          Role role) {
  if (role == Role::kOut) {
    nb::ndarray<> writable;
    if (!nb::try_cast(object, writable, false)) return false;
    imported_ = nb::ndarray<nb::ro>(writable);
  } else if (!nb::try_cast(object, imported_, false)) {
    return false;
  }
  view_ = view_of(op, name, imported_, role);
  return view_.has_value();
}

void Array::borrow_from_gpu(Call& call, std::string_view name, nb::handle object, int device,
                            Role role) {
  if (borrow_dlpack(call.op(), name, call.export_capsule(name, object, device), role)) return;
  interop().attr("refuse_gpu_array")(call.op(), name, object, role == Role::kTarget);
}

Array::Array(Call& call, const Array& like, DType dtype, const Dims& shape)
    : foreign_(like.foreign_) {
  // Works out the strides and checks the size. Its data is never used.
  const Dims no_strides;
  const View layout(this, dtype, shape,
                    shape == like.view().shape() ? core::strides_like(like.view()) : no_strides,
                    like.view().device());
  if (layout.device().type == DeviceType::kCuda) {
    allocate_on_gpu(call, layout);
  } else {
    allocate_on_host(call.op(), layout, like.view().data());
  }
}

void Array::allocate_on_gpu(Call& call, const View& layout) {
  const auto as_list = [](const Dims& dims) {
    nb::list list;
    for (const std::int64_t value : dims) list.append(value);
    return list;
  };
  const nb::object own =
      interop().attr("allocate_like")(call.op(), foreign_, as_list(layout.shape()),
                                      as_list(layout.strides()), name_of(layout.dtype()));
  if (!own.is_none()) {
    out_ = own;
    return borrow_from_gpu(call, "the result", own, layout.device().index, Role::kTensor);
  }
  auto [owner, data] =
      call.allocate(layout.numel() * size_of(layout.dtype()), layout.device().index);
  owner_ = std::move(owner);
  view_.emplace(data, layout.dtype(), layout.shape(), layout.strides(), layout.device());
}

void Array::allocate_on_host(std::string_view op, const View& layout, const void* input) {
  const Dims& shape = layout.shape();
  const DType dtype = layout.dtype();
  const auto size = static_cast<npy_intp>(size_of(dtype));
  std::array<npy_intp, kMaxRank> dims;
  std::array<npy_intp, kMaxRank> byte_strides;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    dims[d] = shape[d];
    byte_strides[d] = layout.strides()[d] * size;
  }

  const std::size_t bytes = layout.numel() * size;
  auto [owner, data] =
      bytes >= kCachedFromBytes ? cached_memory(op, bytes, input) : std::pair<nb::object, void*>();
  owner_ = nb::steal(PyArray_NewFromDescr(
      &PyArray_Type, new_descriptor(op, dtype, foreign_.is_valid()), static_cast<int>(shape.size()),
      dims.data(), byte_strides.data(), data, data != nullptr ? NPY_ARRAY_WRITEABLE : 0, nullptr));
  if (!owner_.is_valid() ||
      (data != nullptr && PyArray_SetBaseObject(as_array(owner_), owner.release().ptr()) < 0)) {
    throw nb::python_error();
  }
  view_.emplace(PyArray_DATA(as_array(owner_)), dtype, shape, layout.strides());
}

nb::object Array::result() {
  if (out_.is_valid()) {
    if (!out_.is(owner_))
      interop().attr("finish_out")(out_, owner_.is_valid() ? owner_ : nb::none());
    return out_;
  }
  if (!foreign_.is_valid()) return owner_;
  return interop().attr("adopt")(export_view(view(), owner_), foreign_);
}

nb::object Array::reduced_result() {
  if (foreign_.is_valid() || view().rank() > 0) return result();
  PyObject* const scalar = PyArray_Return(as_array(owner_.release()));
  if (scalar == nullptr) throw nb::python_error();
  return nb::steal(scalar);
}

}  // namespace softlane::python
