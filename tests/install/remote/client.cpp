// Stands in for the kernels of uqkernels._cpu, and has the shell command UQ_SERVER run every call.
#include <sys/socket.h>

#include <mutex>
#include <stdexcept>

#include "wire.h"

namespace uq {
namespace {

int start_server() {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) throw std::runtime_error("no socket pair");
  if (fork() == 0) {
    dup2(ends[1], STDIN_FILENO), dup2(ends[1], STDOUT_FILENO);
    _exit(execlp("sh", "sh", "-c", UQ_SERVER, nullptr));
  }
  close(ends[1]);
  return ends[0];
}

}  // namespace

Status launch_baseline(int op, const Call& call, int threads) {
  static const int server = start_server();
  static std::mutex one_call_at_a_time;
  const std::lock_guard lock(one_call_at_a_time);
  const auto over = [](auto move) {
    return [move](void* data, int64_t size) {
      if (!transfer(move, server, data, size)) throw std::runtime_error(UQ_SERVER " has died");
    };
  };
  Request request{op, threads, call};
  over(write)(&request, sizeof request);
  for_each_buffer(request.call, over(write));
  Status status;
  over(read)(&status, sizeof status);
  for_each_buffer(request.call, over(read));
  return status;
}

Status launch_avx2(int op, const Call& call, int threads) { return launch_baseline(op, call, threads); }
Status launch_avx512(int op, const Call& call, int threads) { return launch_baseline(op, call, threads); }

}  // namespace uq
