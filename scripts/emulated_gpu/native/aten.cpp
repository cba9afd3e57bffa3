// Gives ATen's CUDA kernels their values.
//
// Each call first runs torch's own CUDA code, which checks the arguments, allocates the results and
// launches kernels that do nothing. The CPU's kernel for the same operation then goes on the
// stream, and works on the same memory.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include <set>

#include "emulator.h"

using at::Tensor;
using c10::IValue;
using c10::OperatorHandle;
using Stack = std::vector<IValue>;
using namespace emulator;

namespace {

// These launch nothing, or only copy, which the stand-in driver does by itself.
const std::set<std::string> LEFT_ALONE = {
    "aten::empty", "aten::empty_strided", "aten::_efficientzerotensor", "aten::resize_",
    "aten::set_",  "aten::is_set_to",     "aten::record_stream",        "aten::_fused_sdp_choice",
    "aten::_local_scalar_dense"};

template <class Change>
IValue map_tensors(const IValue& value, Change change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const IValue& each : value.toListRef()) changed.push_back(map_tensors(each, change));
  return changed;
}

std::vector<Tensor> tensors_in(const Stack& values) {
  std::vector<Tensor> found;
  for (const IValue& each : values) {
    if (each.isTensor()) found.push_back(each.toTensor());
    if (each.isList())
      for (Tensor& inner : tensors_in(each.toListRef().vec())) found.push_back(inner);
  }
  return found;
}

// Keeps the CPU's work from autograd, autocast, dispatch modes and the profiler.
struct PlainDispatch {
  c10::impl::ForceDispatchKeyGuard keys{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::default_excluded_set};
  at::DisableRecordFunctionGuard unprofiled;
};

// It owns no memory. So, as on a GPU, only stream order keeps a block from being reused too soon.
Tensor host_view(const Tensor& tensor) {
  auto address = const_cast<void*>(tensor.const_data_ptr());
  return at::from_blob(address, tensor.sizes(), tensor.strides(), at::dtype(tensor.scalar_type()));
}

// A kernel takes the host's values as they are at its launch.
Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cuda()) return host_view(tensor);
  Tensor copy = tensor.clone();
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
    copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  return copy;
}

// Draws differ from a real GPU's, but follow from the CUDA generator's state in the same way.
at::Generator host_generator(const IValue& given) {
  auto device = c10::Device(c10::kCUDA, c10::cuda::current_device());
  auto source = given.isNone() ? at::globalContext().defaultGenerator(device) : given.toGenerator();
  return at::detail::createCPUGenerator(c10::get_hash(source.current_seed(), source.get_offset()));
}

Stack host_arguments(const OperatorHandle& op, const Stack& arguments) {
  Stack host;
  for (auto& declared : op.schema().arguments()) {
    const IValue& given = arguments[host.size()];
    if (declared.name() == "generator") host.push_back(host_generator(given));
    else if (given.isDevice()) host.push_back(c10::Device(c10::kCPU));
    else host.push_back(map_tensors(given, on_host));
  }
  return host;
}

struct NamedArguments {
  const OperatorHandle& op;
  const Stack& values;
  IValue operator[](const char* name) const {
    auto index = op.schema().argumentIndexWithName(name);
    return index ? values[*index] : IValue();
  }
};

// Flash, memory-efficient and cuDNN attention. The backward pass makes its log-sums anew.
Stack attention(NamedArguments given) {
  TORCH_CHECK(given["dropout_p"].toDouble() == 0, "attention with dropout is not emulated");
  Tensor query = given["query"].toTensor(), key = given["key"].toTensor();
  Tensor value = given["value"].toTensor();
  auto mask = given["attn_bias"].toOptional<Tensor>();
  if (mask && !mask->defined()) mask.reset();
  bool causal = given["is_causal"].toBool();
  auto scale = given["scale"].toOptional<double>();
  auto [mixed, log_sums] =
      at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, 0, causal, mask, scale);
  if (given["out"].isNone()) return {mixed};
  auto [of_query, of_key, of_value] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
      given.values[0].toTensor(), query, key, value, mixed, log_sums, 0, causal, mask, scale);
  return {of_query, of_key, of_value};
}

// A matmul whose result is wider than its factors.
Stack widening_matmul(NamedArguments given) {
  auto wide = [&](const char* name) { return given[name].toTensor().to(at::kFloat); };
  Tensor product = given["mat1"].isNone()
                       ? wide("self").matmul(wide("mat2"))
                       : wide("self").addmm(wide("mat1"), wide("mat2"), given["beta"].toScalar(),
                                            given["alpha"].toScalar());
  return {product};
}

Stack rms_norm_backward(NamedArguments given) {
  Tensor scale = given["rstd"].toTensor().reshape({-1, 1}), input = given["input"].toTensor();
  auto rows = [&](const Tensor& tensor) { return tensor.reshape({scale.size(0), -1}).to(at::kFloat); };
  Tensor normed = rows(input).mul(scale), upstream = rows(given["grad_out"].toTensor());
  auto weight = given["weight"].toOptional<Tensor>().value_or(Tensor());
  Tensor weighted = weight.defined() ? upstream.mul(weight.flatten()) : upstream;
  Tensor of_input = weighted.sub(normed.mul(weighted.mul(normed).mean(1, true))).mul(scale);
  auto shape = given["normalized_shape"].toIntVector();
  return {of_input.view(input.sizes()), upstream.mul(normed).sum(0).view(shape)};
}

// The CPU has a kernel of its own for nearly every operation.
Stack compute(const OperatorHandle& op, Stack arguments) {
  const auto& [name, overload] = op.operator_name();
  if (name.starts_with("aten::_scaled_dot_product")) return attention({op, arguments});
  if (name.ends_with("mm") && overload.starts_with("dtype")) return widening_matmul({op, arguments});
  // Without bf16 instructions, a CPU's own kernel takes a hundred times as long as fp32's.
  if (name == "aten::mm" && arguments[0].toTensor().scalar_type() == at::kBFloat16)
    return widening_matmul({op, arguments});
  if (name == "aten::_fused_rms_norm_backward") return rms_norm_backward({op, arguments});
  op.callBoxed(arguments);
  return arguments;
}

void run_on_host(const OperatorHandle& op, const Stack& arguments, const std::vector<Tensor>& results) {
  PlainDispatch plain;
  try {
    std::vector<Tensor> computed = tensors_in(compute(op, arguments));
    for (size_t i = 0; i < std::min(results.size(), computed.size()); i++)
      if (results[i].defined() && computed[i].defined() &&
          results[i].const_data_ptr() != computed[i].const_data_ptr())
        results[i].copy_(computed[i]);
  } catch (const c10::Error& error) {
    std::string why = error.what_without_backtrace();
    fail_device(op.operator_name().name + ": " + why.substr(0, why.find(". ")));
  }
}

// In a dry run a skipped kernel leaves zeros, and not what another tensor once held.
void zero_new_tensors() {
  c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker([](const auto& entry) {
    if (entry.action_ == entry.ALLOC)
      submit(Stream(entry.stream_), [at = entry.addr_, bytes = entry.size_] { zero((void*)at, bytes); });
  });
}

struct InAtenCall {
  explicit InAtenCall(bool inside) : before(std::exchange(in_aten_call(), inside)) {}
  ~InAtenCall() { in_aten_call() = before; }
  bool before;
};

class EmulatedKernel : public c10::OperatorKernel {
 public:
  explicit EmulatedKernel(const OperatorHandle& op)
      : real_(op.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA)),
        copies_(op.operator_name().name.ends_with("copy_")),
        // Indexing reads values only for a mask, and then through nonzero.
        reads_values_(op.operator_name().name != "aten::index" &&
                      (op.hasTag(at::Tag::dynamic_output_shape) ||
                       op.hasTag(at::Tag::data_dependent_output))) {}

  void operator()(const OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (in_aten_call() && !reads_values_) return real_.callBoxed(op, keys, stack);
    size_t count = op.schema().arguments().size(), base = stack->size() - count;
    Stack arguments(stack->begin() + base, stack->end());
    std::vector<Tensor> tensors = tensors_in(arguments);
    if (reads_values_) {
      stack->resize(base);
      for (IValue& result : compute_now(op, arguments)) stack->push_back(result);
      return;
    }
    auto is_on_host = [](const Tensor& each) { return each.defined() && each.is_cpu(); };
    if (copies_ && std::ranges::any_of(tensors, is_on_host)) return real_.callBoxed(op, keys, stack);
    {
      InAtenCall inside(true);
      real_.callBoxed(op, keys, stack);
    }
    PlainDispatch plain;
    std::vector<Tensor> results = tensors_in(Stack(stack->begin() + base, stack->end()));
    tensors.insert(tensors.end(), results.begin(), results.end());
    c10::DeviceIndex device = -1;
    bool skipped = false;
    for (const Tensor& each : tensors)
      if (each.defined() && each.is_cuda()) device = each.get_device(), skipped |= is_skipped(each.nbytes());
    Stream stream = c10::cuda::getCurrentCUDAStream(device);
    if (skipped) return submit(stream, [] {});
    for (Tensor& each : results) each = each.defined() && each.is_cuda() ? host_view(each) : Tensor();
    submit(stream, [op, host = host_arguments(op, arguments), results] { run_on_host(op, host, results); });
  }

 private:
  // For a result whose size or value the host needs. The real call waits for the stream too.
  static Stack compute_now(const OperatorHandle& op, const Stack& arguments) {
    TORCH_CHECK(!op.schema().is_mutable(), op.operator_name(), " is not emulated");
    InAtenCall outside(false);
    PlainDispatch plain;
    c10::cuda::stream_synchronize(c10::cuda::getCurrentCUDAStream());
    Stack results = compute(op, host_arguments(op, arguments));
    for (IValue& each : results)
      each = map_tensors(each, [](const Tensor& tensor) {
        Tensor uploaded = at::empty(tensor.sizes(), tensor.options().device(c10::kCUDA));
        return uploaded.copy_(tensor);
      });
    return results;
  }

  c10::SafeKernelFunction real_;
  bool copies_, reads_values_;
};

bool launches_kernels(const OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  if (!name.starts_with("aten::") || LEFT_ALONE.contains(name)) return false;
  for (auto& result : op.schema().returns())
    if (result.alias_info() && !result.alias_info()->isWrite()) return false;  // a view
  return op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) || name == "aten::copy_";
}

struct NoWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

extern "C" void emulated_gpu_replace_kernels() {
  NoWarnings quiet;  // about replacing kernels
  c10::WarningUtils::WarningHandlerGuard guard(&quiet);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || !launches_kernels(*op)) continue;
    auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<EmulatedKernel>(*op));
    // For good: the handle is never freed.
    new auto(dispatcher.registerImpl(name, c10::DispatchKey::CUDA, std::move(kernel), std::nullopt,
                                     nullptr, "emulated GPU"));
  }
}

extern "C" void emulated_gpu_allocator_started() {
  if (is_dry()) zero_new_tensors();
}
