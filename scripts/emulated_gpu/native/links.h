// The connections of one communicator's rank to each of its peers: Unix sockets.
#pragma once
#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

namespace emulator {

struct Transfer {
  // Both ends must agree on it, or they hang, as NCCL's do.
  struct Header {
    uint64_t operation, bytes;
    bool operator==(const Header&) const = default;
  };
  int peer;
  bool sends;
  Header header;
  char* data;
  // Fewer than the header says, where a dry run skips the data.
  size_t bytes;
};

class Links {
 public:
  // Returns once every rank has called it with the same name.
  Links(const std::string& name, int ranks, int rank);
  ~Links();
  // Makes all the transfers at once. Like a kernel, it waits for a lost peer until it is aborted.
  bool exchange(const std::vector<Transfer>& transfers, const std::atomic<bool>& aborted);

 private:
  struct Link {
    int socket = -1;
    // Between nodes: the files that take the network card at either end down.
    std::vector<std::string> outages;
  };
  void greet(int socket, int rank);
  std::vector<Link> links_;
};

}  // namespace emulator
