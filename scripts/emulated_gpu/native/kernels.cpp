// Launches. No device code runs: aten.cpp computes ATen's kernels, and a dry run skips the rest.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "emulator.h"

using namespace emulator;

namespace {

constexpr size_t LARGEST_DRY_BYTES = 1 << 20;

std::atomic<int> log_descriptor = -1;
auto& mutex = *new std::mutex;
auto& names = *new std::unordered_map<const void*, const char*>;

thread_local struct {
  dim3 grid, block;
  size_t shared_bytes;
  Stream stream;
} configuration;

const char* name_of(const void* function) {
  std::lock_guard lock(mutex);
  auto found = names.find(function);
  return found == names.end() ? "an unknown kernel" : found->second;
}

bool holds_gil() {
  static auto check = (int (*)())dlsym(RTLD_DEFAULT, "PyGILState_Check");
  return check && check();
}

// torch.cuda._sleep, whose argument counts the GPU's cycles.
Work spin(void** arguments) {
  std::chrono::milliseconds time(*(int64_t*)arguments[0] / CYCLES_PER_MILLISECOND);
  return [time] { std::this_thread::sleep_for(time); };
}

}  // namespace

bool emulator::is_dry() {
  static bool dry = getenv("EMULATED_GPU_DRY");
  return dry;
}

bool emulator::is_skipped(size_t bytes) { return is_dry() && bytes > LARGEST_DRY_BYTES; }

bool& emulator::in_aten_call() {
  thread_local bool inside;
  return inside;
}

void emulator::log_call(const char* kind, const char* name, size_t size) {
  if (int descriptor = log_descriptor; descriptor >= 0)
    dprintf(descriptor, "%s\t%.300s\t%zu\t%d\n", kind, name, size, holds_gil());
}

int emulator::launch(const char* name, Stream stream, void** arguments) {
  log_call("launch", name);
  if (in_aten_call()) return device_status();
  if (strstr(name, "spin_kernel")) submit_blocking(stream, spin(arguments));
  else if (!is_dry()) fail_device(std::string(name) + " cannot be computed here. Try --dry.");
  else if (waits_for_peers(name)) submit_blocking(stream, wait_for_peers());
  else submit(stream, [] {});  // it still takes a place in the queue
  return device_status();
}

extern "C" {

void emulated_gpu_log_to(int descriptor) { log_descriptor = descriptor; }

// What nvcc's generated code calls.
void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFunction(void**, const void* function, char*, const char* name) {
  std::lock_guard lock(mutex);
  names[function] = name;
}
cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  return *kernel = function, cudaSuccess;
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, Stream stream) {
  return configuration = {grid, block, shared_bytes, stream}, 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* bytes, Stream* stream) {
  *grid = configuration.grid, *block = configuration.block;
  *bytes = configuration.shared_bytes, *stream = configuration.stream;
  return cudaSuccess;
}
cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, Stream stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

}  // extern "C"

SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaUnregisterFatBinary)
SUCCEEDS(__cudaRegisterVar)

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, Stream stream) {
  return cudaError_t(launch(name_of(kernel), stream, arguments));
}
cudaError_t cudaLaunchCooperativeKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                                        size_t shared_bytes, Stream stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void* kernel, void** arguments) {
  return cudaError_t(launch(name_of(kernel), how->stream, arguments));
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* found, const void*) {
  *found = {};
  found->maxThreadsPerBlock = 1024, found->numRegs = 32;
  found->ptxVersion = found->binaryVersion = 90;
  found->maxDynamicSharedSizeBytes = 227 << 10;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return *blocks = 2, cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  return *blocks = 2, cudaSuccess;
}
SUCCEEDS(cudaFuncSetAttribute)

// Kernels that Triton or NVRTC compiles at run time. A function's handle is its name.
CUresult cuModuleLoadData(CUmodule* module, const void*) {
  return *module = CUmodule(new char), CUresult(enter_context());
}
CUresult cuModuleLoad(CUmodule* module, const char*) { return cuModuleLoadData(module, nullptr); }
CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
  return cuModuleLoadData(module, image);
}
CUresult cuModuleUnload(CUmodule module) { return delete (char*)module, CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  log_call("load", name);
  return *function = CUfunction(strdup(name)), CUDA_SUCCESS;
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  bool threads = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK;
  return *value = threads ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0, CUDA_SUCCESS;
}
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) {
  return *blocks = 2, CUDA_SUCCESS;
}
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuTensorMapEncodeTiled)

CUresult cuLaunchKernel(CUfunction function, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, unsigned, Stream stream, void** arguments, void**) {
  return CUresult(launch((const char*)function, stream, arguments));
}
CUresult cuLaunchCooperativeKernel(CUfunction function, unsigned, unsigned, unsigned, unsigned,
                                   unsigned, unsigned, unsigned, Stream stream, void** arguments) {
  return CUresult(launch((const char*)function, stream, arguments));
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* how, CUfunction function, void** arguments, void**) {
  return CUresult(launch((const char*)function, how->hStream, arguments));
}
