#include "links.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <map>
#include <system_error>

#include "emulator.h"

using namespace emulator;

namespace {

constexpr int POLL_MILLISECONDS = 20;

int checked(int result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return result;
}

int new_socket() { return checked(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket"); }

// Through the folder's descriptor, since a socket's path must be short.
sockaddr_un address_of(int folder, const std::string& name, int rank) {
  sockaddr_un address = {AF_UNIX};
  snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/nccl.%s.%d", folder,
           name.c_str(), rank);
  return address;
}

// Processes that see the same GPUs are on the same node.
size_t node() {
  const char* gpus = getenv("CUDA_VISIBLE_DEVICES");
  return std::hash<std::string>()(gpus ? gpus : "");
}

// The transfers to or from one peer, in order, and how far the first has got.
class Lane {
 public:
  void add(const Transfer& transfer) { transfers_.push_back(&transfer); }
  bool is_done() const { return transfers_.empty(); }
  bool is_stuck() const { return stuck_; }

  // Moves what can be moved without waiting.
  void advance(int socket) {
    while (!is_done() && !stuck_) {
      const Transfer& transfer = *transfers_.front();
      bool in_header = moved_ < sizeof header_;
      if (transfer.sends) header_ = transfer.header;
      if (!in_header && header_ != transfer.header) return void(stuck_ = true);
      size_t left = sizeof header_ + (in_header ? 0 : transfer.bytes) - moved_;
      if (!left) {
        transfers_.pop_front(), moved_ = 0;
        continue;
      }
      char* at = in_header ? (char*)&header_ + moved_ : transfer.data + moved_ - sizeof header_;
      ssize_t count = transfer.sends ? send(socket, at, left, MSG_DONTWAIT | MSG_NOSIGNAL)
                                     : recv(socket, at, left, MSG_DONTWAIT);
      if (count <= 0) return void(stuck_ = !count || errno != EAGAIN);
      moved_ += count;
    }
  }

 private:
  std::deque<const Transfer*> transfers_;
  Transfer::Header header_;
  size_t moved_ = 0;
  bool stuck_ = false;
};

}  // namespace

Links::Links(const std::string& name, int ranks, int rank) : links_(ranks) {
  int folder = checked(open(machine_file("").c_str(), O_PATH | O_CLOEXEC), "open");
  int listener = new_socket();
  sockaddr_un own = address_of(folder, name, rank);
  checked(bind(listener, (sockaddr*)&own, sizeof own), "bind");
  checked(listen(listener, ranks), "listen");
  for (int peer = 0; peer < rank; peer++) {
    sockaddr_un address = address_of(folder, name, peer);
    int socket = new_socket();
    while (connect(socket, (sockaddr*)&address, sizeof address)) usleep(2000);
    greet(socket, rank);
  }
  for (int peer = rank + 1; peer < ranks; peer++)
    greet(checked(TEMP_FAILURE_RETRY(accept4(listener, 0, 0, SOCK_CLOEXEC)), "accept"), rank);
  unlink(own.sun_path);
  close(listener);
  close(folder);
}

void Links::greet(int socket, int rank) {
  struct {
    int rank, gpu;
    size_t node;
  } own = {rank, physical_gpu(), node()}, peer;
  send(socket, &own, sizeof own, MSG_NOSIGNAL);
  if (TEMP_FAILURE_RETRY(recv(socket, &peer, sizeof peer, MSG_WAITALL)) != sizeof peer)
    throw std::runtime_error("a peer was lost while connecting");
  Link& link = links_[peer.rank];
  link.socket = socket;
  if (peer.node != own.node)
    for (int gpu : {own.gpu, peer.gpu})
      link.outages.push_back(machine_file("gpu" + std::to_string(gpu) + ".link_down"));
}

Links::~Links() {
  for (Link& link : links_)
    if (link.socket >= 0) close(link.socket);
}

bool Links::exchange(const std::vector<Transfer>& transfers, const std::atomic<bool>& aborted) {
  std::map<std::pair<int, bool>, Lane> lanes;
  for (const Transfer& transfer : transfers) lanes[{transfer.peer, transfer.sends}].add(transfer);
  auto exists = [](const std::string& path) { return !access(path.c_str(), F_OK); };
  while (!aborted) {
    std::vector<pollfd> waiting;
    bool done = true;
    for (auto& [ends, lane] : lanes) {
      if (lane.is_done()) continue;
      auto [peer, sends] = ends;
      Link& link = links_[peer];
      bool down = std::ranges::any_of(link.outages, exists);
      if (!down) lane.advance(link.socket);
      done &= lane.is_done();
      if (!down && !lane.is_done() && !lane.is_stuck())
        waiting.push_back({link.socket, short(sends ? POLLOUT : POLLIN)});
    }
    if (done) return true;
    poll(waiting.data(), waiting.size(), POLL_MILLISECONDS);
  }
  return false;
}
