// Runs the calls that arrive on its standard input, with the portable kernels.
#include <type_traits>
#include <vector>

#include "wire.h"

int main() {
  using namespace uq;
  Request request;
  while (transfer(read, STDIN_FILENO, &request, sizeof request)) {
    std::vector<std::vector<char>> buffers;
    for_each_buffer(request.call, [&](auto& pointer, int64_t size) {
      const auto misalignment = reinterpret_cast<uintptr_t>(pointer) % 16;  // kept as the caller had it
      char* data = buffers.emplace_back(misalignment + size).data() + misalignment;
      pointer = reinterpret_cast<std::decay_t<decltype(pointer)>>(data);
      transfer(read, STDIN_FILENO, data, size);
    });
    Status status = launch_baseline(request.op, request.call, request.threads);
    transfer(write, STDOUT_FILENO, &status, sizeof status);
    for_each_buffer(request.call,
                    [](void* data, int64_t size) { transfer(write, STDOUT_FILENO, data, size); });
  }
}
