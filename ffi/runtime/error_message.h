// A failure in words.
#pragma once

#include <sstream>

#include "comm/workspace.h"

namespace moe {

// By CallKind, and then the row collectives. A Status has room for 16.
inline constexpr std::string_view kCalls[] = {"a call",
                                              "dispatch",
                                              "redispatch",
                                              "a weighted redispatch",
                                              "combine",
                                              "lending experts",
                                              "all_to_all_v",
                                              "all_to_all_v_2d",
                                              "all_to_all_v_2d_inverse",
                                              "all_to_all_indexed",
                                              "ragged_all_to_all",
                                              "all_to_all",
                                              "broadcast",
                                              "put",
                                              "balance"};

inline CallKind call_named(std::string_view name) {
  auto found = std::find(std::begin(kCalls), std::end(kCalls), name);
  if (found == std::end(kCalls)) throw std::runtime_error("no call is named " + std::string(name));
  return CallKind(found - kCalls);
}

inline std::string explain(Status status, int rank, double timeout_seconds) {
  std::ostringstream text;
  text << kCalls[int(status.call())] << " failed on rank " << rank << ": rank " << status.culprit();
  Cause cause = status.cause();
  if (cause == Cause::kMissing) text << " did not make the call";
  if (cause == Cause::kStalled) text << " began the call but did not finish it";
  if (cause == Cause::kMissing || cause == Cause::kStalled)
    text << " within " << timeout_seconds << " s";
  if (cause == Cause::kMismatch)
    text << " and another rank disagree on the call, its shapes, its dtypes or its layout";
  if (cause == Cause::kWrongMesh)
    text << " runs it under a mesh whose devices are not in the group's order";
  if (cause == Cause::kClosed) text << " has closed the group";
  if (cause == Cause::kRefused)
    text << " has a negative split, count or offset, a run past the end of its array, an index "
            "out of range, a row received twice, or counts that differ from its peers'";
  if (cause == Cause::kOverflow)
    text << " has no room for all of its rows, because tokens repeat an expert id: pass a capacity "
            "to the layout";
  text << ". That was call " << status.epoch() - kFirstCount + 1
       << " since the group was made or reset";
  return text.str();
}

}  // namespace moe
