// The kernel benchmark's command line.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "algos/calls.h"

namespace moe::bench {

constexpr char kUsage[] =
    "usage: kernel_bench [OPTION...] RANKS HIDDEN EXPERTS TOP_K TOKENS...\n"
    "       kernel_bench [OPTION...] --splits RANKS HIDDEN EXPERTS MIB...\n"
    "       kernel_bench RUN --and RUN...   one process for several of the above. They must agree\n"
    "                                       in RANKS, --devices, --sms, --transport, --fenced\n"
    "                                       and --once\n"
    "  --devices   put each rank on a GPU of its own, instead of all on the first\n"
    "  --splits    time all_to_all_v_2d of so many MiB a rank, instead of round trips\n"
    "  --transport auto|direct|stream\n"
    "  --wire plain|fp8|nvfp4\n"
    "  --keep-quantized   with --wire fp8: time a dispatch with dequantize=False and a plain one\n"
    "  --algorithm auto|direct|low_latency   the last is taken wherever the call fits its cells,\n"
    "                     and the second never, on either transport\n"
    "  --link-delay NS    delay every flag between ranks; needs JAX_MOE_COMM_FAULT_INJECTION=ON\n"
    "  --link-rate GB_S   hold the bytes that leave each rank, and those that enter it, to this\n"
    "                     rate; it needs the same build\n"
    "  --layer INNER      time routed_experts' kernels with SwiGLU, instead of round trips\n"
    "  --adapters RANK    with --layer: freeze the matrices, and train adapters of this rank\n"
    "  --decode    with --layer: time a small batch's forward pass, instead of a training step\n"
    "  --rotate    take turns among so many inputs and outputs that none is in the L2 cache\n"
    "  --routing FILE     int32 ids, [tokens, TOP_K], which are cut into a run for each rank\n"
    "  --sms N     SMs for each rank, instead of an even share of the GPU\n"
    "  --skew N    the first expert gets N times the mean load\n"
    "  --fenced    stream as over links that may tear 128-byte stores\n"
    "  --once      few steps and a long timeout, for sanitizers and profilers\n"
    "  --parts     also time dispatch and combine by themselves";

// In the order of Transport, Wire and LowLatency.
inline const std::vector<std::string> kTransportNames = {"direct", "stream", "auto"};
inline const std::vector<std::string> kWireNames = {"plain", "fp8", "nvfp4"};
inline const std::vector<std::string> kAlgorithmNames = {"auto", "direct", "low_latency"};

struct Options {
  int transport = 2;
  Wire wire = Wire::kPlain;
  LowLatency algorithm = LowLatency::kBySize;
  std::string routing;
  int link_delay_ns = 0;
  double link_rate = 0;  // In bytes a nanosecond, or 0 for links as fast as memory.
  int inner = 0;
  int adapter_rank = 0;
  int sms = 0;
  int skew = 1;
  bool keep_quantized = false;
  bool decode = false;
  bool devices = false;
  bool rotate = false;
  bool fenced = false;
  bool parts = false;
  bool splits = false;
  bool once = false;
  std::vector<int> numbers;

  explicit Options(const std::vector<std::string>& words) {
    for (auto word = words.begin(); word != words.end(); ++word) {
      auto value = [&] { return ++word != words.end() ? *word : throw std::runtime_error(kUsage); };
      if (*word == "--transport") {
        transport = index_of(value(), kTransportNames);
      } else if (*word == "--wire") {
        wire = Wire(index_of(value(), kWireNames));
      } else if (*word == "--algorithm") {
        algorithm = LowLatency(index_of(value(), kAlgorithmNames));
      } else if (*word == "--routing") {
        routing = value();
      } else if (*word == "--link-delay") {
        std::string delay = value();
        link_delay_ns = delay == "0" ? 0 : positive(delay);
      } else if (*word == "--link-rate") {
        link_rate = std::atof(value().c_str());
        require(link_rate > 0, "--link-rate must be a positive number");
      } else if (*word == "--layer") {
        inner = positive(value());
      } else if (*word == "--adapters") {
        adapter_rank = positive(value());
      } else if (*word == "--keep-quantized") {
        keep_quantized = true;
      } else if (*word == "--decode") {
        decode = true;
      } else if (*word == "--devices") {
        devices = true;
      } else if (*word == "--rotate") {
        rotate = true;
      } else if (*word == "--sms") {
        sms = positive(value());
      } else if (*word == "--skew") {
        skew = positive(value());
      } else if (*word == "--fenced") {
        fenced = true;
      } else if (*word == "--parts") {
        parts = true;
      } else if (*word == "--splits") {
        splits = true;
      } else if (*word == "--once") {
        once = true;
      } else {
        numbers.push_back(positive(*word));
      }
    }
    if (numbers.size() < (splits ? 4 : 5)) throw std::runtime_error(kUsage);
    require(numbers[2] <= kMaxExperts, "EXPERTS can be at most 4096");
    if (splits) {
      require(numbers[2] % numbers[0] == 0, "RANKS must divide EXPERTS");
      require(!rotate && !keep_quantized && routing.empty(),
              "--splits takes none of --rotate, --keep-quantized and --routing");
    } else {
      require(numbers[3] <= std::min(kMaxTopK, numbers[2]),
              "TOP_K can be at most 32 and at most EXPERTS");
    }
    require(!devices || link_rate == 0,
            "--link-rate models links on one GPU, and excludes --devices");
    require(routing.empty() || skew == 1, "--routing and --skew exclude each other");
    bool is_direct = chosen_transport() == Transport::kDirect;
    require(!decode || (inner && routing.empty() && skew == 1 && numbers[2] <= kMostRouterColumns),
            "--decode needs --layer and at most 1024 EXPERTS, and routes by itself");
    require(!adapter_rank || (inner && !decode && adapter_rank % kMatmulWidthMultiple == 0),
            "--adapters needs --layer and a multiple of 8, and excludes --decode");
    if (inner) {
      require(is_direct && wire == Wire::kPlain && !splits && !rotate,
              "--layer needs --transport direct, and takes none of --wire, --splits and --rotate");
      require(numbers[0] > 1 && numbers[2] % numbers[0] == 0 && 2 * numbers[2] <= kMaxExperts,
              "--layer needs 2 or more RANKS, which divide at most 2048 EXPERTS");
      require(numbers[1] % kMatmulWidthMultiple == 0 && inner % kMatmulWidthMultiple == 0,
              "--layer needs multiples of 8 as HIDDEN and INNER");
    }
    require(
        !keep_quantized || (is_direct && wire == Wire::kFp8 && numbers[1] % kFp8Block == 0),
        "--keep-quantized needs --wire fp8, --transport direct and a multiple of 128 as HIDDEN");
  }

  int steps(bool is_small) const { return once ? 1 : is_small ? 200 : 10; }

  // "auto" takes `direct` wherever that can work, and here it always can.
  Transport chosen_transport() const {
    return kTransportNames[transport] == "auto" ? Transport::kDirect : Transport(transport);
  }

  // What a Rig is made from.
  auto rig_settings() const {
    return std::tuple(numbers[0], devices, sms, chosen_transport(), fenced, once);
  }

 private:
  static void require(bool holds, const char* message) {
    if (!holds) throw std::runtime_error(message);
  }

  static int index_of(const std::string& name, const std::vector<std::string>& names) {
    auto found = std::find(names.begin(), names.end(), name);
    return found != names.end() ? found - names.begin() : throw std::runtime_error(kUsage);
  }

  static int positive(const std::string& word) {
    int number = std::atoi(word.c_str());
    return number > 0 ? number : throw std::runtime_error(kUsage);
  }
};

inline std::vector<Options> parse_runs(const std::vector<std::string>& words) {
  std::vector<std::vector<std::string>> lines(1);
  for (const std::string& word : words) {
    if (word == "--and") {
      lines.emplace_back();
    } else {
      lines.back().push_back(word);
    }
  }
  std::vector<Options> runs(lines.begin(), lines.end());
  for (const Options& run : runs) {
    if (run.rig_settings() != runs.front().rig_settings()) throw std::runtime_error(kUsage);
  }
  return runs;
}

}  // namespace moe::bench
