// Transformer Engine's user buffers: kernels that wait for their peers where NCCL cannot see it.
//
// The processes that share memory with one another are a tensor-parallel group. They launch the
// same kernels in the same order, so the n-th that waits ends once all have reached their n-th.
// No data moves.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

#include "emulator.h"

using namespace emulator;

namespace {

// More than a host can run ahead. Streams reach kernels out of order, so one counter will not do.
constexpr size_t SLOTS = 1 << 16;
using Reached = std::atomic<size_t>[SLOTS];

auto& mutex = *new std::mutex;
auto& group = *new std::map<ino_t, Reached*>;

Reached* join(int descriptor) {
  struct stat file;
  fstat(descriptor, &file);
  std::lock_guard lock(mutex);
  auto& reached = group[file.st_ino];
  if (reached) return reached;
  int access = PROT_READ | PROT_WRITE;
  return reached = (Reached*)mmap(nullptr, sizeof(Reached), access, MAP_SHARED, descriptor, 0);
}

// Stands for whatever memory this process exports.
int own_descriptor() {
  static int descriptor = [] {
    int made = memfd_create("user-buffers", MFD_CLOEXEC);
    return ftruncate(made, sizeof(Reached)) ? -1 : made;
  }();
  return descriptor;
}

}  // namespace

bool emulator::waits_for_peers(const char* kernel) {
  return strstr(kernel, "userbuffers") && (strstr(kernel, "recv") || strstr(kernel, "sum_inplace"));
}

Work emulator::wait_for_peers() {
  static std::atomic<size_t> launched;
  static Reached* own = join(own_descriptor());
  std::lock_guard lock(mutex);
  return [peers = group, number = ++launched] {
    (*own)[number % SLOTS] = number;
    for (auto [_, reached] : peers)
      for (int pause = 20; (*reached)[number % SLOTS] < number; pause = std::min(2 * pause, 5000))
        usleep(pause);
  };
}

// With multicast, memory is shared through descriptors.
CUresult cuMemExportToShareableHandle(void* shared, CUmemGenericAllocationHandle,
                                      CUmemAllocationHandleType, unsigned long long) {
  return *(int*)shared = dup(own_descriptor()), CUDA_SUCCESS;
}
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* shared,
                                        CUmemAllocationHandleType) {
  return join(int(intptr_t(shared))), *handle = 0, CUDA_SUCCESS;
}
CUresult cuMulticastCreate(CUmemGenericAllocationHandle* handle, const CUmulticastObjectProp*) {
  return *handle = 0, CUDA_SUCCESS;
}
SUCCEEDS(cuMulticastAddDevice)
SUCCEEDS(cuMulticastBindMem)
SUCCEEDS(cuMulticastUnbind)

// Without it, through handles. Here one holds the path of the descriptor.
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void*) {
  snprintf(handle->reserved, sizeof handle->reserved, "/proc/%d/fd/%d", getpid(), own_descriptor());
  return cudaSuccess;
}
cudaError_t cudaIpcOpenMemHandle(void** address, cudaIpcMemHandle_t handle, unsigned) {
  int descriptor = open(handle.reserved, O_RDWR | O_CLOEXEC);
  if (descriptor < 0) return cudaErrorInvalidResourceHandle;
  join(descriptor);
  close(descriptor);
  return cudaError_t(cuMemAddressReserve((CUdeviceptr*)address, MEMORY_BYTES, 0, 0, 0));
}
cudaError_t cudaIpcCloseMemHandle(void* address) {
  return cudaError_t(cuMemAddressFree(CUdeviceptr(address), MEMORY_BYTES));
}
