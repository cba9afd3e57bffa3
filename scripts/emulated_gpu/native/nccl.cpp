// NCCL. Each operation is work on its stream, in which every rank trades with every other.
#include <nccl.h>

#include <bit>
#include <cstring>
#include <random>
#include <utility>

#include "emulator.h"
#include "links.h"

using namespace emulator;

struct ncclComm {
  int ranks, rank;
  // None for a process that plays one rank alone. Its peers then seem to hold what it holds.
  std::unique_ptr<Links> links;
  std::atomic<bool> aborted = false;
  // A communicator's operations run in the order of their calls, whatever their streams.
  std::shared_ptr<Mark> last;
};

namespace {

enum Kind { SEND, RECEIVE, ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST, REDUCE, ALL_TO_ALL };
const char* const NAMES[] = {"send",       "recv",      "all_reduce", "reduce_scatter",
                             "all_gather", "broadcast", "reduce",     "all_to_all"};

struct Operation {
  Kind kind;
  const void* input;
  void* output;
  // Of what one rank gives to one other.
  size_t count;
  ncclDataType_t type;
  ncclComm_t communicator;
  Stream stream;
  ncclRedOp_t reduction = ncclSum;
  // Or the root.
  int peer = 0;

  size_t bytes() const {
    static const int WIDTHS[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    return count * WIDTHS[type];
  }
  bool is_collective() const { return kind > RECEIVE; }
  bool reduces() const { return kind == ALL_REDUCE || kind == REDUCE_SCATTER || kind == REDUCE; }
  bool moves_data() const { return !is_skipped(bytes() * (is_collective() ? communicator->ranks : 1)); }
  bool flows(int from, int to) const {
    return kind == BROADCAST ? from == peer : kind != REDUCE || to == peer;
  }
  char* part_for(int to) const {
    return (char*)input + (kind == REDUCE_SCATTER || kind == ALL_TO_ALL ? to * bytes() : 0);
  }
  Transfer transfer(int other, bool sends, const void* data) const {
    uint64_t operation = is_collective() ? kind : SEND;
    return {other, sends, {operation, bytes()}, (char*)data, moves_data() ? bytes() : 0};
  }
};

thread_local int group_depth;
thread_local std::vector<Operation> grouped;

struct Bfloat16 {
  uint16_t bits;
  Bfloat16(float value) {
    auto wide = std::bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

// In the order of the ranks, so that all get the same bits. Each partial result is rounded.
template <class T>
void reduce_as(const Operation& operation, const char* parts) {
  auto values = (const T*)parts;
  int ranks = operation.communicator->ranks;
  for (size_t i = 0; i < operation.count; i++) {
    T total = values[i];
    for (int rank = 1; rank < ranks; rank++) {
      T next = values[rank * operation.count + i];
      switch (operation.reduction) {
        case ncclProd: total = total * next; break;
        case ncclMax: total = next > total ? next : total; break;
        case ncclMin: total = next < total ? next : total; break;
        default: total = total + next;
      }
    }
    ((T*)operation.output)[i] = operation.reduction == ncclAvg ? T(total / ranks) : total;
  }
}

void reduce(const Operation& operation, const char* parts) {
  switch (operation.type) {
    case ncclInt8: return reduce_as<int8_t>(operation, parts);
    case ncclUint8: return reduce_as<uint8_t>(operation, parts);
    case ncclInt32: return reduce_as<int32_t>(operation, parts);
    case ncclInt64: return reduce_as<int64_t>(operation, parts);
    case ncclFloat32: return reduce_as<float>(operation, parts);
    case ncclFloat64: return reduce_as<double>(operation, parts);
    case ncclBfloat16: return reduce_as<Bfloat16>(operation, parts);
    default: fail_device("NCCL's reductions in type " + std::to_string(operation.type) + " are not emulated");
  }
}

void run_collective(const Operation& operation) {
  auto& [ranks, rank, links, aborted, last] = *operation.communicator;
  size_t bytes = operation.moves_data() ? operation.bytes() : 0;
  // Apart from the output, which may also be the input.
  auto parts = std::make_unique_for_overwrite<char[]>(ranks * bytes);
  std::vector<Transfer> transfers;
  for (int other = 0; other < ranks; other++) {
    char* part = parts.get() + other * bytes;
    if (other == rank || !links) {
      if (operation.input) memcpy(part, operation.part_for(rank), bytes);
      continue;
    }
    if (operation.flows(rank, other))
      transfers.push_back(operation.transfer(other, true, operation.part_for(other)));
    if (operation.flows(other, rank)) transfers.push_back(operation.transfer(other, false, part));
  }
  if ((links && !links->exchange(transfers, aborted)) || !bytes) return;
  if (operation.kind == BROADCAST) memcpy(operation.output, &parts[operation.peer * bytes], bytes);
  else if (!operation.reduces()) memcpy(operation.output, parts.get(), ranks * bytes);
  else if (operation.flows(rank, rank)) reduce(operation, parts.get());
}

// The sends and receives of a group are made together, so that their order does not matter.
void run(const std::vector<Operation>& operations) {
  ncclComm_t communicator = operations[0].communicator;
  std::vector<Transfer> transfers;
  for (const Operation& each : operations) {
    if (each.is_collective()) run_collective(each);
    else if (each.kind == SEND) transfers.push_back(each.transfer(each.peer, true, each.input));
    else transfers.push_back(each.transfer(each.peer, false, each.output));
  }
  if (communicator->links) communicator->links->exchange(transfers, communicator->aborted);
}

ncclResult_t refuse(const char* what) {
  fprintf(stderr, "emulated GPU: %s is not emulated\n", what);
  return ncclInvalidUsage;
}

ncclResult_t call(const Operation& operation) {
  if (!operation.is_collective() && operation.peer == operation.communicator->rank)
    return refuse("a send from a rank to itself");
  log_call("collective", NAMES[operation.kind], operation.bytes());
  ncclGroupStart();
  grouped.push_back(operation);
  return ncclGroupEnd();
}

}  // namespace

ncclResult_t ncclGroupStart() { return group_depth++, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  if (--group_depth || grouped.empty()) return ncclSuccess;
  auto operations = std::exchange(grouped, {});
  ncclComm_t communicator = operations[0].communicator;
  Stream stream = operations[0].stream;
  for (const Operation& each : operations)
    if (each.communicator != communicator || each.stream != stream)
      return refuse("a group over several communicators or streams");
  log_call("launch", "nccl");
  order_after(stream, communicator->last);
  submit_blocking(stream, [operations] { run(operations); });
  communicator->last = mark(stream);
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  return snprintf(id->internal, sizeof id->internal, "%08x%08x", random(), random()), ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* made, int ranks, ncclUniqueId id, int rank) {
  if (enter_context()) return ncclUnhandledCudaError;
  log_call("communicator", "nccl", ranks);
  try {
    auto links = getenv("EMULATED_GPU_ALONE") ? nullptr : new Links(id.internal, ranks, rank);
    *made = new ncclComm{ranks, rank, std::unique_ptr<Links>(links)};
    return ncclSuccess;
  } catch (const std::exception& error) {
    fprintf(stderr, "emulated GPU: NCCL could not connect: %s\n", error.what());
    return ncclRemoteError;
  }
}
ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  return ncclCommInitRank(made, ranks, id, rank);
}
ncclResult_t ncclCommInitRankScalable(ncclComm_t* made, int ranks, int rank, int, ncclUniqueId* ids,
                                      ncclConfig_t*) {
  return ncclCommInitRank(made, ranks, ids[0], rank);
}

ncclResult_t ncclCommFinalize(ncclComm_t communicator) {
  return await_mark(communicator->last), ncclSuccess;
}
ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
  ncclCommFinalize(communicator);
  return delete communicator, ncclSuccess;
}
// It is not freed, since its operations may still be queued behind a stuck kernel.
ncclResult_t ncclCommAbort(ncclComm_t communicator) { return communicator->aborted = true, ncclSuccess; }

ncclResult_t ncclCommCount(const ncclComm_t communicator, int* ranks) {
  return *ranks = communicator->ranks, ncclSuccess;
}
ncclResult_t ncclCommUserRank(const ncclComm_t communicator, int* rank) {
  return *rank = communicator->rank, ncclSuccess;
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, Stream stream) {
  return call({SEND, input, nullptr, count, type, communicator, stream, ncclSum, peer});
}
ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, Stream stream) {
  return call({RECEIVE, nullptr, output, count, type, communicator, stream, ncclSum, peer});
}
ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t reduction, ncclComm_t communicator, Stream stream) {
  return call({ALL_REDUCE, input, output, count, type, communicator, stream, reduction});
}
ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t communicator, Stream stream) {
  return call({REDUCE_SCATTER, input, output, count, type, communicator, stream, reduction});
}
ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                        ncclRedOp_t reduction, int root, ncclComm_t communicator, Stream stream) {
  return call({REDUCE, input, output, count, type, communicator, stream, reduction, root});
}
ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t communicator, Stream stream) {
  return call({ALL_GATHER, input, output, count, type, communicator, stream});
}
ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type,
                          ncclComm_t communicator, Stream stream) {
  return call({ALL_TO_ALL, input, output, count, type, communicator, stream});
}
ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t communicator, Stream stream) {
  return call({BROADCAST, input, output, count, type, communicator, stream, ncclSum, root});
}
ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root,
                       ncclComm_t communicator, Stream stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, communicator, stream);
}
