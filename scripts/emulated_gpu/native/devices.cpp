// The driver's start, contexts, errors, and devices with the properties of an H100.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <fstream>
#include <mutex>
#include <sstream>
#include <vector>

#include "emulator.h"

using namespace emulator;

namespace {

// As nvml.c numbers them.
constexpr int FIRST_UUID = 0xa0, FIRST_BUS = 0x18;

std::once_flag starting;
std::atomic<bool> started, forked;
std::atomic<unsigned long long> contexts;
std::atomic<int> fault;
auto& visible = *new std::vector<int>;
thread_local int current;

void find_visible_gpus() {
  int count = 0;
  std::ifstream(machine_file("count")) >> count;
  const char* chosen = getenv("CUDA_VISIBLE_DEVICES");
  for (int gpu = 0; !chosen && gpu < count; gpu++) visible.push_back(gpu);
  std::istringstream entries(chosen ? chosen : "");
  for (std::string entry; getline(entries, entry, ',');) {
    int gpu = -1;
    if (sscanf(entry.c_str(), "GPU-%x", &gpu) == 1) gpu -= FIRST_UUID;
    else sscanf(entry.c_str(), "%d", &gpu);
    if (gpu < 0 || gpu >= count) break;
    visible.push_back(gpu);
  }
}

// Like the real driver, it refuses a process that was forked after it had started.
cudaError_t start() {
  std::call_once(starting, [] {
    find_visible_gpus();
    pthread_atfork(nullptr, nullptr, [] { forked = true; });
    started = true;
  });
  if (forked) return cudaErrorInitializationError;
  return visible.empty() ? cudaErrorNoDevice : cudaSuccess;
}

cudaError_t check(int device) {
  if (auto error = start()) return error;
  return device >= 0 && size_t(device) < visible.size() ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaDeviceProp properties(int device) {
  cudaDeviceProp p = {};
  strcpy(p.name, "Emulated GPU");
  p.uuid.bytes[3] = char(FIRST_UUID + visible[device]);
  p.pciBusID = FIRST_BUS + visible[device];
  p.major = 9;
  p.multiProcessorCount = 132;
  p.warpSize = 32;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
  p.maxThreadsDim[2] = 64;
  p.maxGridSize[0] = INT32_MAX;
  p.maxGridSize[1] = p.maxGridSize[2] = 65535;
  p.maxThreadsPerMultiProcessor = 2048;
  p.maxBlocksPerMultiProcessor = 32;
  p.regsPerBlock = p.regsPerMultiprocessor = 65536;
  p.sharedMemPerBlock = 48 << 10;
  p.sharedMemPerBlockOptin = 227 << 10;
  p.sharedMemPerMultiprocessor = 228 << 10;
  p.l2CacheSize = 50 << 20;
  p.memoryBusWidth = 5120;
  p.totalGlobalMem = MEMORY_BYTES;
  p.unifiedAddressing = p.concurrentKernels = p.cooperativeLaunch = p.clusterLaunch = 1;
  return p;
}

int attribute(CUdevice_attribute which, int device) {
  auto p = properties(device);
  switch (which) {
#define IS(name, value) case CU_DEVICE_ATTRIBUTE_##name: return value
    IS(COMPUTE_CAPABILITY_MAJOR, p.major);
    IS(MULTIPROCESSOR_COUNT, p.multiProcessorCount);
    IS(WARP_SIZE, p.warpSize);
    IS(MAX_THREADS_PER_BLOCK, p.maxThreadsPerBlock);
    IS(MAX_BLOCK_DIM_X, p.maxThreadsDim[0]);
    IS(MAX_BLOCK_DIM_Y, p.maxThreadsDim[1]);
    IS(MAX_BLOCK_DIM_Z, p.maxThreadsDim[2]);
    IS(MAX_GRID_DIM_X, p.maxGridSize[0]);
    IS(MAX_GRID_DIM_Y, p.maxGridSize[1]);
    IS(MAX_GRID_DIM_Z, p.maxGridSize[2]);
    IS(MAX_THREADS_PER_MULTIPROCESSOR, p.maxThreadsPerMultiProcessor);
    IS(MAX_BLOCKS_PER_MULTIPROCESSOR, p.maxBlocksPerMultiProcessor);
    IS(MAX_REGISTERS_PER_BLOCK, p.regsPerBlock);
    IS(MAX_REGISTERS_PER_MULTIPROCESSOR, p.regsPerMultiprocessor);
    IS(MAX_SHARED_MEMORY_PER_BLOCK, p.sharedMemPerBlock);
    IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, p.sharedMemPerBlockOptin);
    IS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, p.sharedMemPerMultiprocessor);
    IS(L2_CACHE_SIZE, p.l2CacheSize);
    IS(GLOBAL_MEMORY_BUS_WIDTH, p.memoryBusWidth);
    IS(PCI_BUS_ID, p.pciBusID);
    IS(CLOCK_RATE, CYCLES_PER_MILLISECOND);
    IS(MEMORY_CLOCK_RATE, 2'619'000);
    IS(UNIFIED_ADDRESSING, 1);
    IS(CONCURRENT_KERNELS, 1);
    IS(COOPERATIVE_LAUNCH, 1);
    IS(CLUSTER_LAUNCH, 1);
    IS(MULTICAST_SUPPORTED, 1);
    IS(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1);
    IS(HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 1);
#undef IS
    default: return 0;
  }
}

CUcontext context_of(int device) { return CUcontext(size_t(device) + 1); }

void* find_function(const std::string& name) {
  Dl_info self;
  dladdr((void*)find_function, &self);
  void* library = dlopen(self.dli_fname, RTLD_NOLOAD | RTLD_LAZY);
  for (auto version : {"", "_v2", "_v3"})
    if (void* function = dlsym(library, (name + version).c_str())) return function;
  return nullptr;
}

}  // namespace

std::string emulator::machine_file(const std::string& name) {
  const char* folder = getenv("NVML_STAND_IN");
  return std::string(folder ? folder : "/nonexistent") + "/" + name;
}

int emulator::physical_gpu() { return check(current) ? -1 : visible[current]; }

int emulator::enter_context() {
  if (auto error = check(current)) return error;
  if (!(contexts.fetch_or(1ull << current) >> current & 1)) {
    auto name = "gpu" + std::to_string(physical_gpu()) + ".context." + std::to_string(getpid());
    std::ofstream(machine_file(name));
  }
  return fault;
}

void emulator::fail_device(const std::string& why) {
  if (!fault.exchange(cudaErrorLaunchFailure)) fprintf(stderr, "emulated GPU: %s\n", why.c_str());
}

int emulator::device_status() { return fault; }

// What the generated stand-ins of all other CUDA and NCCL functions call.
extern "C" int emulated_gpu_refuse(const char* function, int status) {
  fprintf(stderr, "emulated GPU: %s is not emulated\n", function);
  return status;
}

cudaError_t cudaGetLastError() { return cudaError_t(fault.load()); }
cudaError_t cudaPeekAtLastError() { return cudaGetLastError(); }
const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInitializationError: return "initialization error";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorLaunchFailure: return "unspecified launch failure";
    case cudaErrorNotSupported: return "operation not supported";
    default: return "invalid argument";
  }
}

cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDA_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }
cudaError_t cudaGetDeviceCount(int* count) {
  auto error = start();
  *count = error ? 0 : visible.size();
  return error;
}
cudaError_t cudaGetDevice(int* device) { return *device = current, start(); }
cudaError_t cudaSetDevice(int device) {
  if (auto error = check(device)) return error;
  current = device;
  return cudaError_t(enter_context());
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* found, int device) {
  if (auto error = check(device)) return error;
  return *found = properties(device), cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int device) {
  if (auto error = check(device)) return error;
  return *value = attribute(CUdevice_attribute(which), device), cudaSuccess;
}
cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
  if (auto error = check(device)) return error;
  return snprintf(text, size, "0000:%02x:00.0", properties(device).pciBusID), cudaSuccess;
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return *can = device != peer, cudaSuccess;
}
SUCCEEDS(cudaDeviceEnablePeerAccess)

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = find_function(name);
  if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

// The driver's statuses have the runtime's numbers.
CUresult cuInit(unsigned) { return CUresult(start()); }
CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }
CUresult cuGetErrorString(CUresult error, const char** text) {
  return *text = cudaGetErrorString(cudaError_t(error)), CUDA_SUCCESS;
}
CUresult cuGetErrorName(CUresult error, const char** text) { return cuGetErrorString(error, text); }
CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* result) {
  return CUresult(cudaGetDriverEntryPointByVersion(name, function, version, flags,
                                                   (cudaDriverEntryPointQueryResult*)result));
}
// Libraries with a runtime of their own, such as CUPTI, ask for this, and then find no GPU.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuDeviceGetCount(int* count) {
  return started ? CUresult(cudaGetDeviceCount(count)) : CUDA_ERROR_NOT_INITIALIZED;
}
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, CUresult(check(index)); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  return CUresult(cudaDeviceGetAttribute(value, cudaDeviceAttr(which), device));
}

CUresult cuCtxGetDevice(CUdevice* device) { return CUresult(cudaGetDevice(device)); }
CUresult cuCtxGetCurrent(CUcontext* context) {
  return *context = contexts >> current & 1 ? context_of(current) : nullptr, CUDA_SUCCESS;
}
CUresult cuCtxSetCurrent(CUcontext context) {
  return context ? CUresult(cudaSetDevice(size_t(context) - 1)) : CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return *context = context_of(device), CUresult(check(device));
}
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0, *active = contexts >> device & 1;
  return CUDA_SUCCESS;
}
SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuLogsRegisterCallback)
SUCCEEDS(cuLogsUnregisterCallback)
