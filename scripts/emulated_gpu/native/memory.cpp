// Device memory is host memory that takes no room until it is written. Copies keep stream order.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "emulator.h"

using namespace emulator;

namespace {

constexpr size_t PAGE = 4096, GRANULE = 2 << 20;

struct Range {
  size_t bytes = 0;
  cudaMemoryType type = cudaMemoryTypeUnregistered;
  int device = 0;
};

// What cuMemCreate gives. It only counts against the capacity: an address range has its own pages.
struct Physical {
  size_t bytes;
  int device;
};

auto& mutex = *new std::mutex;
auto& ranges = *new std::map<char*, Range>;
auto& used = *new std::map<int, size_t>;

size_t round_up(size_t number, size_t unit) { return (number + unit - 1) / unit * unit; }

int current_device() {
  int device = 0;
  cudaGetDevice(&device);
  return device;
}

bool claim(int device, size_t bytes) {
  std::lock_guard lock(mutex);
  if (used[device] + bytes > MEMORY_BYTES) return false;
  return used[device] += bytes, true;
}

void release(int device, size_t bytes) {
  std::lock_guard lock(mutex);
  used[device] -= bytes;
}

void remember(void* address, size_t bytes, cudaMemoryType type) {
  std::lock_guard lock(mutex);
  ranges[(char*)address] = {bytes, type, current_device()};
}

Range forget(void* address) {
  std::lock_guard lock(mutex);
  auto node = ranges.extract((char*)address);
  return node ? node.mapped() : Range{};
}

Range range_of(const void* address) {
  std::lock_guard lock(mutex);
  auto after = ranges.upper_bound((char*)address);
  if (after == ranges.begin()) return {};
  auto& [start, range] = *std::prev(after);
  return address < start + range.bytes ? range : Range{};
}

cudaError_t reserve(void** address, size_t bytes, cudaMemoryType type) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  size_t whole = round_up(bytes + 1, PAGE);
  auto start = (char*)mmap(nullptr, whole + GRANULE, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (start == MAP_FAILED) return cudaErrorMemoryAllocation;
  auto aligned = (char*)round_up(size_t(start), GRANULE);
  munmap(start, aligned - start);
  munmap(aligned + whole, start + GRANULE - aligned);
  madvise(aligned, whole, MADV_NOHUGEPAGE);
  remember(*address = aligned, bytes, type);
  return cudaSuccess;
}

Range unreserve(void* address) {
  Range range = forget(address);
  if (range.type) munmap(address, round_up(range.bytes + 1, PAGE));
  return range;
}

}  // namespace

void emulator::zero(void* address, size_t bytes) {
  auto start = (char*)address, first_page = (char*)round_up(size_t(start), PAGE);
  if (!is_skipped(bytes)) return void(memset(start, 0, bytes));
  size_t paged = (start + bytes - first_page) / PAGE * PAGE;
  memset(start, 0, first_page - start);
  madvise(first_page, paged, MADV_DONTNEED);
  memset(first_page + paged, 0, start + bytes - first_page - paged);
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  if (int error = enter_context()) return cudaError_t(error);
  if (!claim(current_device(), bytes)) return cudaErrorMemoryAllocation;
  return reserve(address, bytes, cudaMemoryTypeDevice);
}
cudaError_t cudaFree(void* address) {
  if (int error = enter_context(); error || !address) return cudaError_t(error);
  await_device();
  Range range = unreserve(address);
  release(range.device, range.bytes);
  return cudaSuccess;
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  std::lock_guard lock(mutex);
  *total = MEMORY_BYTES, *free = MEMORY_BYTES - used[current_device()];
  return cudaError_t(enter_context());
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  if (int error = enter_context()) return cudaError_t(error);
  log_call("pin", "allocated", bytes);
  return reserve(address, bytes, cudaMemoryTypeHost);
}
cudaError_t cudaMallocHost(void** address, size_t bytes) { return cudaHostAlloc(address, bytes, 0); }
cudaError_t cudaFreeHost(void* address) {
  await_device();
  return unreserve(address), cudaSuccess;
}
cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned) {
  if (range_of(address).type) return cudaErrorHostMemoryAlreadyRegistered;
  log_call("pin", "registered", bytes);
  remember(address, bytes, cudaMemoryTypeHost);
  return cudaError_t(enter_context());
}
cudaError_t cudaHostUnregister(void* address) {
  return forget(address).type ? cudaSuccess : cudaErrorHostMemoryNotRegistered;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
  Range range = range_of(address);
  *found = {};
  found->type = range.type, found->device = range.device;
  found->devicePointer = range.type ? (void*)address : nullptr;
  found->hostPointer = range.type == cudaMemoryTypeDevice ? nullptr : (void*)address;
  return cudaSuccess;
}
// Triton asks for the device's address of each argument.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr address) {
  if (which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  if (!range_of((void*)address).type) return CUDA_ERROR_INVALID_VALUE;
  return *(CUdeviceptr*)value = address, CUDA_SUCCESS;
}

// As in CUDA, only pinned memory is read and written after the call has returned.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, Stream stream) {
  cudaMemoryType target = range_of(to).type, source = range_of(from).type;
  if (!bytes || (in_aten_call() && target == cudaMemoryTypeDevice)) return cudaSuccess;
  if (is_skipped(bytes)) bytes = 0;
  if (!target) {
    await_stream(stream);
    memmove(to, from, bytes);
  } else if (!source) {
    submit(stream, [to, staged = std::vector((char*)from, (char*)from + bytes)] {
      std::copy(staged.begin(), staged.end(), (char*)to);
    });
  } else {
    submit(stream, [=] { memmove(to, from, bytes); });
  }
  return cudaError_t(device_status());
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  if (auto error = cudaMemcpyAsync(to, from, bytes, kind, nullptr)) return error;
  return cudaStreamSynchronize(nullptr);
}
cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, Stream stream) {
  if (!in_aten_call() && !is_skipped(bytes)) submit(stream, [=] { memset(address, value, bytes); });
  return cudaError_t(device_status());
}
cudaError_t cudaMemset(void* address, int value, size_t bytes) {
  return cudaMemsetAsync(address, value, bytes, nullptr);
}

// Virtual memory, which torch's expandable segments and multicast user buffers use.
CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  return CUresult(reserve((void**)address, bytes, cudaMemoryTypeDevice));
}
CUresult cuMemAddressFree(CUdeviceptr address, size_t) {
  return unreserve((void*)address), CUDA_SUCCESS;
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long) {
  if (properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC) return CUDA_ERROR_NOT_PERMITTED;
  if (!claim(properties->location.id, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = size_t(new Physical{bytes, properties->location.id});
  return CUresult(enter_context());
}
// Another process's memory, and a multicast object, have the handle 0.
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  if (std::unique_ptr<Physical> physical{(Physical*)handle}) release(physical->device, physical->bytes);
  return CUDA_SUCCESS;
}
SUCCEEDS(cuMemMap)
SUCCEEDS(cuMemSetAccess)
CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  return madvise((void*)address, bytes, MADV_DONTNEED) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}
CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return *bytes = GRANULE, CUDA_SUCCESS;
}
CUresult cuMulticastGetGranularity(size_t* bytes, const CUmulticastObjectProp*,
                                   CUmulticastGranularity_flags) {
  return *bytes = GRANULE, CUDA_SUCCESS;
}
