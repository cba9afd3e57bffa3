// Streams and events. A stream runs its work in order, and the host runs ahead of a stream that waits.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <signal.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "emulator.h"

using namespace emulator;
using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;

struct CUstream_st {
  std::deque<Work> queue;
  std::condition_variable has_work;
  size_t submitted = 0, completed = 0;
  bool running = false, has_thread = false;
  int priority = 0;
};

struct emulator::Mark {
  bool reached = false;
  Clock::time_point time;
};

struct CUevent_st {
  std::shared_ptr<Mark> mark;
};

namespace {

// About what a real launch queue holds. When it is full, the host blocks inside the launch.
constexpr size_t QUEUE_DEPTH = 1024;

// Never destroyed, since a stuck stream's thread outlives main().
auto& mutex = *new std::mutex;
auto& progress = *new std::condition_variable;
auto& streams = *new std::vector<Stream>;
auto& default_streams = *new std::map<int, Stream>;

Stream create() { return streams.emplace_back(new CUstream_st); }

Stream resolve(Stream stream) {
  if (stream && stream != cudaStreamLegacy && stream != cudaStreamPerThread) return stream;
  auto& found = default_streams[physical_gpu()];
  return found ? found : found = create();
}

void run(Stream stream, Work work, Lock& lock) {
  stream->running = true;
  lock.unlock();
  work();
  work = nullptr;
  lock.lock();
  stream->running = false;
  stream->completed++;
  progress.notify_all();
}

void serve(Stream stream) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  pthread_setname_np(pthread_self(), "emulated-stream");
  for (Lock lock(mutex);;) {
    stream->has_work.wait(lock, [&] { return !stream->running && !stream->queue.empty(); });
    Work work = std::move(stream->queue.front());
    stream->queue.pop_front();
    run(stream, std::move(work), lock);
  }
}

void enqueue(Stream stream, Work work, Lock& lock) {
  progress.wait(lock, [&] { return stream->queue.size() < QUEUE_DEPTH; });
  stream->submitted++;
  stream->queue.push_back(std::move(work));
  if (!std::exchange(stream->has_thread, true)) std::thread(serve, stream).detach();
  stream->has_work.notify_one();
}

void drain(Stream stream, Lock& lock) {
  progress.wait(lock, [stream, last = stream->submitted] { return stream->completed >= last; });
}

std::shared_ptr<Mark> mark_of(cudaEvent_t event) {
  Lock lock(mutex);
  return event->mark;
}

bool is_reached(const std::shared_ptr<Mark>& mark) {
  Lock lock(mutex);
  return !mark || mark->reached;
}

cudaError_t status(bool ready = true) {
  return device_status() ? cudaError_t(device_status()) : ready ? cudaSuccess : cudaErrorNotReady;
}

}  // namespace

void emulator::submit(Stream stream, Work work) {
  Lock lock(mutex);
  stream = resolve(stream);
  if (stream->completed < stream->submitted) return enqueue(stream, std::move(work), lock);
  stream->submitted++;
  run(stream, std::move(work), lock);
  if (!stream->queue.empty()) stream->has_work.notify_one();
}

void emulator::submit_blocking(Stream stream, Work work) {
  Lock lock(mutex);
  enqueue(resolve(stream), std::move(work), lock);
}

void emulator::await_stream(Stream stream) {
  log_call("wait", "stream");
  Lock lock(mutex);
  drain(resolve(stream), lock);
}

void emulator::await_device() {
  log_call("wait", "device");
  Lock lock(mutex);
  for (Stream stream : std::vector(streams)) drain(stream, lock);
}

std::shared_ptr<Mark> emulator::mark(Stream stream) {
  auto made = std::make_shared<Mark>();
  submit(stream, [made] {
    Lock lock(mutex);
    *made = {true, Clock::now()};
  });
  return made;
}

void emulator::await_mark(const std::shared_ptr<Mark>& mark) {
  Lock lock(mutex);
  progress.wait(lock, [&] { return !mark || mark->reached; });
}

void emulator::order_after(Stream stream, std::shared_ptr<Mark> mark) {
  if (!is_reached(mark)) submit_blocking(stream, [mark] { await_mark(mark); });
}

// Every stream is non-blocking, as those of torch and Transformer Engine are.
cudaError_t cudaStreamCreateWithPriority(Stream* stream, unsigned, int priority) {
  if (int error = enter_context()) return cudaError_t(error);
  Lock lock(mutex);
  (*stream = create())->priority = priority;
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(Stream* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}
cudaError_t cudaStreamCreate(Stream* stream) { return cudaStreamCreateWithFlags(stream, 0); }
SUCCEEDS(cudaStreamDestroy)

cudaError_t cudaStreamGetPriority(Stream stream, int* priority) {
  Lock lock(mutex);
  *priority = resolve(stream)->priority;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0, *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(Stream stream) {
  Lock lock(mutex);
  stream = resolve(stream);
  return status(stream->completed == stream->submitted);
}
cudaError_t cudaStreamSynchronize(Stream stream) {
  if (int error = enter_context()) return cudaError_t(error);
  await_stream(stream);
  return status();
}
cudaError_t cudaDeviceSynchronize() {
  if (int error = enter_context()) return cudaError_t(error);
  await_device();
  return status();
}

// Graphs cannot be captured here.
cudaError_t cudaStreamIsCapturing(Stream, cudaStreamCaptureStatus* capturing) {
  *capturing = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(Stream stream, cudaStreamCaptureStatus* capturing,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, capturing);
}
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st;
  return cudaError_t(enter_context());
}
cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, Stream stream) {
  log_call("event", "record");
  auto made = mark(stream);
  Lock lock(mutex);
  event->mark = made;
  return status();
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, Stream stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaStreamWaitEvent(Stream stream, cudaEvent_t event, unsigned) {
  order_after(stream, mark_of(event));
  return status();
}

// Lets a test stop a stream, and let it go on.
CUresult cuStreamWaitValue32(Stream stream, CUdeviceptr address, cuuint32_t value, unsigned flags) {
  if (flags != CU_STREAM_WAIT_VALUE_GEQ) return CUDA_ERROR_NOT_SUPPORTED;
  submit_blocking(stream, [=] {
    while (int32_t(*(volatile cuuint32_t*)address - value) < 0) usleep(5000);
  });
  return CUresult(status());
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (int error = enter_context()) return cudaError_t(error);
  return status(is_reached(mark_of(event)));
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  log_call("wait", "event");
  await_mark(mark_of(event));
  return status();
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t first, cudaEvent_t second) {
  auto start = mark_of(first), end = mark_of(second);
  if (!start || !end) return cudaErrorInvalidResourceHandle;
  if (!is_reached(start) || !is_reached(end)) return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  return status();
}
