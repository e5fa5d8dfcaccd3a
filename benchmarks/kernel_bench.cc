// Times the kernels with no JAX.
#include <cstdio>
#include <cstdlib>

#include "benchmarks.h"

int main(int count, char** words) {
  using namespace moe::bench;
  try {
    std::vector<Options> runs = parse_runs({words + 1, words + count});
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);  // One hardware queue per rank.
    setenv("CUDA_MODULE_LOADING", "EAGER", 1);
    moe::check(cudaSetDevice(0), "opening the GPU");
    double copy_rate = copy_bytes_per_us();
    const Options& first = runs.front();
    Rig rig(first.numbers[0], first.devices, first.sms, first.chosen_transport(), first.fenced,
            first.once ? 20 : 5);
    copy_rate *= rig.gpus();
    for (const Options& options : runs) {
      rig.configure(options.link_delay_ns, options.link_rate, options.algorithm);
      if (options.decode) {
        time_decoding(rig, options, copy_rate);
      } else if (options.inner) {
        time_layers(rig, options);
      } else {
        (options.splits ? time_splits : time_round_trips)(rig, options, copy_rate);
      }
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
