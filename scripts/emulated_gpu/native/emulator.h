// What the parts of the stand-in driver share. aten.cpp, a library of its own, uses it too.
#pragma once
#include <cstddef>
#include <functional>
#include <memory>
#include <string>

struct CUstream_st;

namespace emulator {

constexpr size_t MEMORY_BYTES = size_t(81079) << 20;
constexpr int CYCLES_PER_MILLISECOND = 1'980'000;

using Stream = CUstream_st*;
using Work = std::function<void()>;

// devices.cpp

std::string machine_file(const std::string& name);
// The index that NVML gives this thread's device.
int physical_gpu();
// Starts CUDA and makes this thread's context, if need be. Gives a CUDA status.
int enter_context();
// Like a kernel's fault, it spoils every later call of the process.
void fail_device(const std::string& why);
int device_status();

// streams.cpp

// Runs the work after all that is on the stream: at once if that is idle, else on its thread.
void submit(Stream stream, Work work);
// The same for work that may wait, which never runs on the caller's thread.
void submit_blocking(Stream stream, Work work);
void await_stream(Stream stream);
void await_device();

// A point on a stream, as a CUDA event records it.
struct Mark;
std::shared_ptr<Mark> mark(Stream stream);
void order_after(Stream stream, std::shared_ptr<Mark> mark);
void await_mark(const std::shared_ptr<Mark>& mark);

// kernels.cpp

// In a dry run, kernels that are not ATen's do nothing, and nor does any work on much memory.
bool is_dry();
bool is_skipped(size_t bytes);
// Whether this thread is in the host code of an ATen call, whose results aten.cpp supplies.
bool& in_aten_call();
// For the program's own checks: see calls.py.
void log_call(const char* kind, const char* name, size_t size = 0);
// A kernel's launch. Gives a CUDA status.
int launch(const char* name, Stream stream, void** arguments = nullptr);

// memory.cpp

void zero(void* address, size_t bytes);

// user_buffers.cpp

bool waits_for_peers(const char* kernel);
Work wait_for_peers();

}  // namespace emulator

// Defines a function of the stand-in that has nothing to do. Callers' arguments are ignored.
#define SUCCEEDS(name) extern "C" int succeeds_##name() __asm__(#name); int succeeds_##name() { return 0; }
