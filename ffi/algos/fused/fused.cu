// Hides an exchange behind a matmul. The exchange has a kernel of its own on a few SMs, and the two
// overlap by programmatic dependent launch: the second starts once all blocks of the first are
// running. It may wait for the first, window by window, and the first never waits for it. So
// nothing depends on how many blocks are resident, or on whether the two overlap at all.
//
//   exchange                              first     second
//   Fetch                                 exchange  matmul, whose tiles wait for their rows
//   SendSums of the matmul's rows         matmul    exchange, whose sums wait for their rows
//   any other                             exchange  matmul
//
// Spare warps of the matmul's own blocks could not do this work. They have 56 registers each and no
// shared memory, and all four are busy wherever rows are gathered.
#include <cmath>

#include "algos/fused/kernels.h"

namespace moe::fused {
namespace {

// An SM copies about 28 GB/s to or from a peer, so an eighth of an H100's fill its NVLink. Sums
// read more than they send.
int copying_sms(const RankView& self) { return std::clamp(self.sms / 8, 1, self.max_blocks); }
int summing_sms(const RankView& self) { return std::clamp(self.sms / 4, 1, self.max_blocks); }

// A matmul that comes first goes without the exchange's SMs until it ends. So those are only as
// many as keep up with it: an SM sums a row in the time in which it multiplies this many inputs.
int sms_that_keep_up(const RankView& self, const mma::GroupedMatmul& matmul) {
  constexpr double kInputsPerSum = 230;
  int sms = std::lround(self.sms * kInputsPerSum / (kInputsPerSum + matmul.depth()));
  return std::clamp(sms, 1, std::min(self.sms / 4, self.max_blocks));
}

class Launcher {
 public:
  Launcher(const Caller& caller, const Fused& call)
      : caller_(caller), self_(caller.self), matmul_(call.matmul) {
    constexpr int kFewestSms = 4;
    if (!self_.all_have_wgmma || !mma::takes_wgmma(matmul_) || self_.sms < kFewestSms) return;
    counts_ = call.window_counts;
    matmul_.sms = self_.sms;
    matmul_.beside = {/*has_exchange=*/true, /*is_second=*/true, {}, {},
                      self_.report,          self_.delays};
    mma::clear_counters(matmul_, counts_, caller.stream);
  }

  void operator()(const Fetch& fetch) {
    RowWindows arrived = windows();
    launch_fetch(caller_, fetch, arrived, blocks(copying_sms(self_)));
    if (overlaps()) matmul_.beside.arrived = arrived;
    launch_matmul();
  }

  void operator()(const Lending& lending) {
    direct::launch(caller_, lending, blocks(copying_sms(self_)));
    launch_matmul();
  }

  void operator()(const SendSums& sums) {
    StoredRows stored{windows(), matmul_.group_sizes, matmul_.groups()};
    if (matmul_.result != MatmulResult::kWeights && matmul_.computed_rows() == sums.terms) {
      if (overlaps()) {
        matmul_.sms -= sms_that_keep_up(self_, matmul_);
        matmul_.beside.is_second = false;
        matmul_.beside.stored = stored.windows;
      }
      launch_matmul();
      launch_send_sums(caller_, sums, stored, self_.max_blocks);  // Most start as the matmul ends.
    } else {
      stored.windows.counts = nullptr;  // Its terms are complete.
      launch_send_sums(caller_, sums, stored, blocks(summing_sms(self_)));
      launch_matmul();
    }
  }

 private:
  // Otherwise the two run in turn, each on all SMs.
  bool overlaps() const { return counts_; }
  RowWindows windows() const {
    return RowWindows::of(matmul_.rows, matmul_.members[0].groups, counts_);
  }
  int blocks(int beside_matmul) const { return overlaps() ? beside_matmul : self_.max_blocks; }
  void launch_matmul() const { mma::launch(matmul_, caller_.stream); }

  const Caller& caller_;
  const RankView& self_;
  mma::GroupedMatmul matmul_;
  uint32_t* counts_ = nullptr;
};

}  // namespace

void launch(const Caller& caller, const Fused& call) {
  std::visit(Launcher(caller, call), call.exchange);
}

}  // namespace moe::fused
