// Turns a plain C++ class into a TensorFlow CPU op.
//
//   struct Twice {
//     explicit Twice(const Attributes&);
//     void Compute(KernelContext& context) const;  // May run on several threads at once.
//   };
//   const bool registered =
//       Register<Twice>("AgrisegTwice", {"x: float"}, {"y: float"}, {}, InferShapeFromInput<0>);
//
// Exceptions become TensorFlow errors; std::invalid_argument becomes InvalidArgumentError.
#pragma once

#include <cstdio>
#include <memory>
#include <new>
#include <stdexcept>
#include <type_traits>
#include <vector>

#include "custom_ops/array.h"
#include "custom_ops/tensorflow/c_api.h"

namespace agriseg::tensorflow {

class Status {
 public:
  operator TF_Status*() const { return status_.get(); }
  bool ok() const { return TF_GetCode(*this) == TF_OK; }

  void ThrowIfFailed() const {
    if (TF_GetCode(*this) == TF_RESOURCE_EXHAUSTED) throw std::bad_alloc();
    if (!ok()) throw std::runtime_error(TF_Message(*this));
  }

  // Runs `body` and records what it throws: no exception may cross the C API.
  template <class Body>
  void CaptureExceptions(Body body) {
    try {
      body();
    } catch (const std::invalid_argument& error) {
      TF_SetStatus(*this, TF_INVALID_ARGUMENT, error.what());
    } catch (const std::bad_alloc&) {
      TF_SetStatus(*this, TF_RESOURCE_EXHAUSTED, "Out of memory. Use smaller frames or fewer threads.");
    } catch (const std::exception& error) {
      TF_SetStatus(*this, TF_INTERNAL, error.what());
    }
  }

 private:
  std::unique_ptr<TF_Status, void (*)(TF_Status*)> status_{TF_NewStatus(), TF_DeleteStatus};
};

class Attributes {
 public:
  explicit Attributes(TF_OpKernelConstruction* context) : context_(context) {}
  int32_t GetInt(const char* name) const { return GetAttribute(TF_OpKernelConstruction_GetAttrInt32, name); }
  float GetFloat(const char* name) const { return GetAttribute(TF_OpKernelConstruction_GetAttrFloat, name); }

 private:
  template <class T>
  T GetAttribute(void (*getter)(TF_OpKernelConstruction*, const char*, T*, TF_Status*),
                 const char* name) const {
    Status status;
    T value{};
    getter(context_, name, &value, status);
    status.ThrowIfFailed();
    return value;
  }

  TF_OpKernelConstruction* context_;
};

// One invocation of a kernel. The arrays that it returns are valid for its lifetime.
class KernelContext {
 public:
  explicit KernelContext(TF_OpKernelContext* context) : context_(context) {}

  // Inputs are read in declaration order.
  template <class T>
  Array<const T> NextInput() {
    TF_Tensor* tensor = nullptr;
    TF_GetInput(context_, inputs_++, &tensor, status_);
    RetainTensor(tensor);
    Shape shape(TF_NumDims(tensor));
    for (size_t axis = 0; axis < shape.size(); ++axis) shape[axis] = TF_Dim(tensor, static_cast<int>(axis));
    return {static_cast<const T*>(TF_TensorData(tensor)), shape};
  }

  template <class T>
  T* NextOutput(const Shape& shape) {
    static_assert(std::is_same_v<T, float> || std::is_same_v<T, double> || std::is_same_v<T, int32_t>);
    const TF_DataType type = std::is_same_v<T, float>    ? TF_FLOAT
                             : std::is_same_v<T, double> ? TF_DOUBLE
                                                         : TF_INT32;
    TF_Tensor* tensor =
        TF_AllocateOutput(context_, outputs_++, type, shape.data(), static_cast<int>(shape.size()),
                          CountElements(shape) * sizeof(T), status_);
    RetainTensor(tensor);
    return static_cast<T*>(TF_TensorData(tensor));
  }

 private:
  void RetainTensor(TF_Tensor* tensor) {
    status_.ThrowIfFailed();
    tensors_.emplace_back(tensor, TF_DeleteTensor);
  }

  TF_OpKernelContext* context_;
  Status status_;
  int inputs_ = 0, outputs_ = 0;
  std::vector<std::unique_ptr<TF_Tensor, void (*)(TF_Tensor*)>> tensors_;
};

// A shape function: the first output has the shape of the first input without its last kDropped axes.
template <int kDropped>
void InferShapeFromInput(TF_ShapeInferenceContext* context, TF_Status* status) {
  using Handle = std::unique_ptr<TF_ShapeHandle, void (*)(TF_ShapeHandle*)>;
  Handle input(TF_NewShapeHandle(), TF_DeleteShapeHandle), output(TF_NewShapeHandle(), TF_DeleteShapeHandle);
  TF_ShapeInferenceContextGetInput(context, 0, input.get(), status);
  if (TF_GetCode(status) != TF_OK) return;
  TF_ShapeInferenceContextSubshape(context, input.get(), 0, kDropped ? -kDropped : INT64_MAX, output.get(),
                                   status);
  if (TF_GetCode(status) != TF_OK) return;
  TF_ShapeInferenceContextSetOutput(context, 0, output.get(), status);
}

using Specs = std::vector<const char*>;
using ShapeFunction = void (*)(TF_ShapeInferenceContext*, TF_Status*);

template <class Kernel>
bool Register(const char* name, const Specs& inputs, const Specs& outputs, const Specs& attributes,
              ShapeFunction shape) {
  TF_OpDefinitionBuilder* op = TF_NewOpDefinitionBuilder(name);
  for (const char* spec : inputs) TF_OpDefinitionBuilderAddInput(op, spec);
  for (const char* spec : outputs) TF_OpDefinitionBuilderAddOutput(op, spec);
  for (const char* spec : attributes) TF_OpDefinitionBuilderAddAttr(op, spec);
  TF_OpDefinitionBuilderSetShapeInferenceFunction(op, shape);

  const auto create = [](TF_OpKernelConstruction* context) -> void* {
    Kernel* kernel = nullptr;
    Status status;
    status.CaptureExceptions([&] { kernel = new Kernel(Attributes(context)); });
    if (!status.ok()) TF_OpKernelConstruction_Failure(context, status);
    return kernel;
  };
  const auto compute = [](void* kernel, TF_OpKernelContext* context) {
    Status status;
    status.CaptureExceptions([&] {
      KernelContext call(context);
      static_cast<const Kernel*>(kernel)->Compute(call);
    });
    if (!status.ok()) TF_OpKernelContext_Failure(context, status);
  };
  const auto destroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };

  Status status;
  TF_RegisterOpDefinition(op, status);
  if (status.ok()) {
    TF_RegisterKernelBuilder(name, TF_NewKernelBuilder(name, "CPU", create, compute, destroy), status);
  }
  if (!status.ok()) std::fprintf(stderr, "Could not register %s: %s\n", name, TF_Message(status));
  return status.ok();
}

}  // namespace agriseg::tensorflow
