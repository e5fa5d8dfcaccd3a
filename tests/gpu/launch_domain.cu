// Launches a kernel as the calls do, and prints its memory synchronization domain.
#include <cstdio>

#include "algos/call_builder.cuh"

static __global__ void do_nothing(moe::Call) {}

int main() {
  using moe::check;
  moe::Caller caller{};
  caller.self.is_sm90_or_later = true;
  check(cudaStreamCreate(&caller.stream), "making a stream");
  check(cudaStreamBeginCapture(caller.stream, cudaStreamCaptureModeGlobal), "capturing");
  moe::CallBuilder(caller, moe::CallKind::kNone).launch(do_nothing);
  cudaGraph_t graph;
  check(cudaStreamEndCapture(caller.stream, &graph), "capturing");
  cudaGraphNode_t node;
  size_t nodes = 1;
  check(cudaGraphGetNodes(graph, &node, &nodes), "reading the graph");
  cudaLaunchAttributeValue value;
  check(cudaGraphKernelNodeGetAttribute(node, cudaLaunchAttributeMemSyncDomain, &value),
        "reading the domain");
  std::puts(value.memSyncDomain == cudaLaunchMemSyncDomainRemote ? "remote" : "default");
}
