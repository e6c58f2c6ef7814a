// Gives values to ATen's CUDA operators. Torch's own host code runs first, with its checks, allocations and waits.
// Then the CPU's kernel computes the results, in the same memory and in the order of the stream.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include "driver.h"

namespace {

using at::Tensor;
using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;

// In the order of `Route` in operators.py.
enum Route { kHostCodeThenCpu, kCpuWithAWait };

IValue mapped(const IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(mapped(item, function));
  return list;
}

// With an undefined tensor for each value that is not one, so that the results of two kernels line up.
std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  for (const IValue& value : values) {
    for (const IValue& item : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
      found.push_back(item.isTensor() ? item.toTensor() : Tensor());
    }
  }
  return found;
}

// A CPU tensor over the same memory. Like a CUDA graph, it does not keep that memory allocated.
Tensor on_host(const Tensor& x) {
  if (!x.defined() || !x.is_cuda()) return x;
  auto options = at::TensorOptions().dtype(x.scalar_type());
  void* address = const_cast<void*>(x.const_data_ptr());
  Tensor alias = x.numel() ? at::from_blob(address, x.sizes(), x.strides(), options) : at::empty(x.sizes(), options);
  alias._set_conj(x.is_conj());
  alias._set_neg(x.is_neg());
  return alias;
}

// What a read gives while values are skipped, whatever was left in that memory.
Tensor as_zeros(const Tensor& x) { return x.is_cuda() ? at::zeros(x.sizes(), x.scalar_type()) : x; }

Tensor on_device(const Tensor& x) {
  Tensor copy = at::empty(x.sizes(), x.options().device(at::kCUDA), x.suggest_memory_format());
  on_host(copy).copy_(x);
  return copy;
}

// CUDA's kernels compute half precision in float32, and round once.
Tensor widened(const Tensor& x) { return at::isReducedFloatingType(x.scalar_type()) ? x.to(at::kFloat) : x; }

// Keeps autograd, autocast and Python's modes away from the CPU's kernels.
struct BelowAutograd : c10::impl::ForceDispatchKeyGuard {
  BelowAutograd()
      : ForceDispatchKeyGuard(c10::default_included_set, c10::default_excluded_set | c10::python_ks |
                                                             c10::autograd_dispatch_keyset_with_ADInplaceOrView) {}
};

// Meanwhile the CPU's generator has the device's state, so that the device's draws leave the host's alone.
class DeviceDraws {
 public:
  DeviceDraws() { swap(); }
  ~DeviceDraws() { swap(); }

 private:
  static void swap() {
    static at::Generator other = at::detail::createCPUGenerator(7);
    at::Generator usual = at::detail::getDefaultCPUGenerator();
    Tensor state = usual.get_state();
    usual.set_state(other.get_state());
    other.set_state(state);
  }
};

struct InsideOperator : pretend::Operator {
  InsideOperator() { pretend::current_operator() = this; }
  ~InsideOperator() { pretend::current_operator() = nullptr; }
};

Stack for_cpu(const OperatorHandle& op, Stack arguments) {
  for (size_t i = 0; i < arguments.size(); i++) {
    IValue& value = arguments[i];
    if (op.schema().arguments()[i].name() == "half_to_float") value = false;
    if (value.isDevice()) value = c10::Device(at::kCPU);
    value = value.isGenerator() ? IValue() : mapped(value, on_host);
  }
  return arguments;
}

// Runs the CPU's kernel, and writes its results to `places`.
void compute(const OperatorHandle& op, Stack stack, const std::vector<Tensor>& places) {
  BelowAutograd below;
  std::optional<DeviceDraws> draws;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) draws.emplace();
  if (!op.schema().is_mutable()) {
    for (IValue& value : stack) value = mapped(value, widened);
  }
  try {
    op.callBoxed(&stack);
  } catch (const c10::Error&) {  // the host code has passed the arguments, so a value is at fault
    pretend_counts[pretend::kAssertions]++;
    throw;
  }
  std::vector<Tensor> results = tensors_in(stack);
  for (size_t i = 0; i < places.size(); i++) {
    const Tensor &place = places[i], &result = results[i];
    bool fits = place.defined() && result.defined() && place.numel() == result.numel();
    if (fits && place.const_data_ptr() != result.const_data_ptr()) place.copy_(result.reshape(place.sizes()));
  }
}

// A copy that a kernel makes is one all the same. The driver sees only the others.
void count_copy(const OperatorHandle& op, const Stack& arguments, void* stream) {
  if (op.schema().name() != "aten::copy_" && op.schema().name() != "aten::_foreach_copy_") return;
  pretend::count(stream, pretend::kCopies);
  for (const Tensor& target : tensors_in(arguments[0])) pretend::count(stream, pretend::kCopiedBytes, target.nbytes());
}

class Wrapper : public c10::OperatorKernel {
 public:
  Wrapper(c10::SafeKernelFunction original, Route route) : original_(std::move(original)), route_(route) {}

  void operator()(const OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (route_ == kCpuWithAWait) return run_on_cpu(op, stack);
    if (pretend::current_operator()) return original_.callBoxed(op, keys, stack);
    Stack arguments = torch::jit::last(stack, op.schema().arguments().size()).vec();
    void* stream = c10::cuda::getCurrentCUDAStream().stream();
    {
      InsideOperator inside;
      original_.callBoxed(op, keys, stack);
      if (!inside.has_copied) count_copy(op, arguments, stream);
    }
    if (pretend_skips_values) return;
    BelowAutograd below;
    std::vector<Tensor> places = tensors_in(torch::jit::last(stack, op.schema().returns().size()));
    std::transform(places.begin(), places.end(), places.begin(), on_host);
    pretend::enqueue(stream, [op, places, arguments = for_cpu(op, arguments)] { compute(op, arguments, places); });
  }

 private:
  // For an operator whose host code reads sizes back from its kernels.
  static void run_on_cpu(const OperatorHandle& op, Stack* stack) {
    TORCH_CHECK(pretend::wait(op.schema().name().c_str()), "operation not permitted when stream is capturing");
    BelowAutograd below;
    Stack values = torch::jit::pop(*stack, op.schema().arguments().size());
    if (pretend_skips_values) {
      for (IValue& value : values) value = mapped(value, as_zeros);
    }
    values = for_cpu(op, values);
    op.callBoxed(&values);
    for (const IValue& value : values) stack->push_back(mapped(value, on_device));
  }

  c10::SafeKernelFunction original_;
  Route route_;
};

}  // namespace

extern "C" void pretend_wrap(const char* name, const char* overload, Route route) {
  static auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  auto wrapper = std::make_unique<Wrapper>(op.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA), route);
  library->impl(c10::toString(op.operator_name()).c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(wrapper)));
}
