// The XLA FFI handlers whose work on the GPU involves no other rank.
#include "base/driver.h"
#include "route/placement.h"
#include "xla/handlers.h"

namespace moe {
namespace {

using Integers = ffi::Buffer<ffi::S32>;

void store_word(void* to, uint32_t value, cudaStream_t stream) {
  check(MOE_DRIVER(cuMemsetD32Async)(reinterpret_cast<CUdeviceptr>(to), value, 1, stream),
        "storing a word");
}

// Writes the address of its first result to its second, as two words with the lower one first.
ffi::Error locate(cudaStream_t stream, ffi::AnyBuffer, ffi::Result<ffi::AnyBuffer> buffer,
                  ffi::ResultBufferR1<ffi::U32> words) {
  return reporting_errors([&] {
    require(words->element_count() == 2, "the result", "is malformed");
    auto address = reinterpret_cast<uint64_t>(buffer->untyped_data());
    store_word(words->typed_data(), address, stream);
    store_word(words->typed_data() + 1, address >> 32, stream);
  });
}

ffi::Error choose_slots(cudaStream_t stream, Integers ids, Integers rows, Integers expert_load,
                        ffi::Result<Integers> slot_ids, ffi::Result<Integers> spare_experts,
                        int64_t ranks, int64_t domain_size, int64_t room) {
  return reporting_errors([&] {
    int64_t experts = expert_load.element_count(), spares = spare_experts->element_count();
    size_t choices = ids.element_count();
    require(ranks >= 1 && ranks <= kMaxRanks && experts >= 1 && spares % ranks == 0 &&
                (experts + ranks - 1) / ranks * ranks + spares <= kMaxExperts &&
                rows.element_count() == choices && slot_ids->element_count() == choices,
            "balance", "is malformed");
    require(domain_size == ranks ||
                (domain_size >= 1 && ranks % domain_size == 0 && spares >= experts &&
                 room >= int64_t(choices) && ranks * room <= INT32_MAX),
            "balance", "has too few slots or rows for its domains");
    launch(Balance{int(ranks), int(experts), int(spares / ranks), int(choices), int(domain_size),
                   int(room), ids.typed_data(), rows.typed_data(), expert_load.typed_data(),
                   slot_ids->typed_data(), spare_experts->typed_data()},
           stream);
  });
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    moe_locate, locate,
    bind_stream().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().Ret<ffi::BufferR1<ffi::U32>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(moe_choose_slots, choose_slots,
                              bind_stream()
                                  .Arg<Integers>()
                                  .Arg<Integers>()
                                  .Arg<Integers>()
                                  .Ret<Integers>()
                                  .Ret<Integers>()
                                  .Attr<int64_t>("ranks")
                                  .Attr<int64_t>("domain_size")
                                  .Attr<int64_t>("room"),
                              {kCapturable});

Handlers local_handlers() { return {{"locate", moe_locate}, {"choose_slots", moe_choose_slots}}; }

}  // namespace moe
