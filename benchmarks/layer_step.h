// One rank's training step through routed_experts, with SwiGLU in bf16 and with balancing. It makes
// the calls that jax_moe_comm/_layer/dropless.py and jax_moe_comm/_experts/passes.py lower to.
#pragma once

#include "layer_adapter.h"

namespace moe::bench {

enum class Way {
  kFused,
  kSeparateCalls,  // As on the other transports: dispatch, the experts, and combine.
  kFusedInTurn,    // The fused calls, with each kernel alone on all SMs, as on other GPUs.
  kMatmulsAlone,   // It needs the tables and the rows of an earlier step.
};

class LayerStep {
 public:
  // With an `adapter_rank`, the matrices are frozen and adapters train.
  LayerStep(Arrays& arrays, const Choices& choices, int rank, int hidden, int inner,
            int adapter_rank, int sms)
      : arrays_(arrays),
        ranks_(choices.ranks),
        rank_(rank),
        tokens_(choices.tokens),
        top_k_(choices.top_k),
        experts_(choices.local_experts()),
        hidden_(hidden),
        inner_(inner),
        sms_(sms) {
    prepare_routing(choices);
    draw(x_, int64_t{tokens_} * hidden, 1, 8 * rank);
    draw(dy_, int64_t{tokens_} * hidden, 1, 8 * rank + 1);
    for (int i = 0; i < kMatrices; ++i) {
      for (Matrix* matrix : {&weights_[i], &gradients_[i]})
        *matrix = {floats(experts_ * inner, hidden), floats(experts_ * inner, hidden)};
      draw(weights_[i].own, experts_ * matrix_bytes() / 2,
           1 / std::sqrt(i == kDown ? inner : hidden), 8 * rank + 2 + i);
    }
    if (adapter_rank) prepare_adapters(adapter_rank);
  }

  void launch(Caller caller, Way way) {
    caller.self.sms = sms_;
    caller.self.all_have_wgmma &= way == Way::kFused;
    caller_ = caller;
    way_ = way;
    if (way != Way::kMatmulsAlone) route();
    forward();
    backward();
  }

  // All are bf16 but the last.
  std::vector<Bytes> results() const {
    std::vector<Bytes> all{{y_, tokens_ * row_bytes()}, {dx_, tokens_ * row_bytes()}};
    for (const LayerAdapter& adapter : adapters_)
      all.insert(all.end(), adapter.gradients.begin(), adapter.gradients.end());
    for (int i = 0; adapters_.empty() && i < kMatrices; ++i)
      all.push_back({gradients_[i].own, experts_ * matrix_bytes()});
    all.push_back({d_factors_, rows_ * int64_t{sizeof(float)}});
    return all;
  }

  // What a step must write again before it reads it. A check spoils these first.
  std::vector<Bytes> temporaries() const {
    std::vector<Bytes> all{{arrived_x_, arrivals_ * row_bytes()},
                           {arrived_dy_, arrivals_ * row_bytes()},
                           {terms_, rows_ * row_bytes()},
                           {sums_, arrivals_ * row_bytes()}};
    for (const Matrix& matrix : weights_) all.push_back({matrix.spare, experts_ * matrix_bytes()});
    for (const LayerAdapter& adapter : adapters_)
      all.insert(all.end(), adapter.narrow_rows.begin(), adapter.narrow_rows.end());
    return all;
  }

  int borrowed_experts() const {
    auto spares = download(balance_.spare_experts, ranks_ * experts_);
    return spares.size() - std::count(spares.begin(), spares.end(), -1);
  }

 private:
  enum { kGate, kUp, kDown, kMatrices };

  struct Matrix {
    char* own;
    char* spare;
  };

  int64_t row_bytes() const { return 2 * hidden_; }
  int64_t matrix_bytes() const { return row_bytes() * inner_; }
  char* floats(int64_t rows, int width) const { return arrays_.make<char>(2 * rows * width); }
  int32_t* integers(int64_t count) const { return arrays_.make<int32_t>(count); }

  void prepare_routing(const Choices& choices) {
    Layout for_all{LayoutKind::kRagged, ranks_ * rows_, experts_, 1, false, false};
    count_ = make_dispatch(arrays_, for_all, ranks_, tokens_, top_k_, choices.experts);
    count_.ids = arrays_.upload(choices.ids[rank_]);
    balance_ = {ranks_,
                choices.experts,
                experts_,
                rows_,
                /*domain_size=*/ranks_,
                /*room=*/rows_,
                count_.ids,
                count_.placement.rows,
                count_.route.expert_load,
                integers(rows_),
                integers(choices.experts)};

    std::vector<float> factors;
    std::vector<int32_t> origins(tokens_);
    for (int32_t id : choices.ids[rank_]) factors.push_back((1 + id % 7) / (4.f * top_k_));
    std::iota(origins.begin(), origins.end(), rank_ * tokens_);
    Layout layout = is_packed_ ? Layout{LayoutKind::kRagged, arrivals_, 1, 1, false, false}
                               : Layout{LayoutKind::kPerRank, arrivals_, ranks_, 1, false, false};
    dispatch_ = make_dispatch(arrays_, layout, ranks_, tokens_, top_k_,
                              is_packed_ ? ranks_ : 2 * choices.experts);
    dispatch_.ids = is_packed_ ? integers(rows_) : balance_.slot_ids;
    dispatch_.payload = {2 + is_packed_,
                         {plain_field(arrays_.upload(origins), origins_, 4),
                          plain_field(arrays_.upload(factors), factors_, 4 * top_k_),
                          plain_field(balance_.slot_ids, arrived_ids_, 4 * top_k_)}};
    own_slots_ = is_packed_ ? integers(arrivals_ * top_k_) : dispatch_.route.expert_ids;
    sort_ = {arrivals_,
             top_k_,
             2 * experts_,
             rows_,
             own_slots_,
             integers(2 * experts_),
             integers(arrivals_ * top_k_),
             integers(rows_),
             integers(rows_),
             integers(2 * experts_ * kSortRuns),
             nullptr,
             nullptr};
  }

  // In JAX, small copies pack all adapters of a slot into one row to lend it. They are left out, so
  // as many bytes are lent from an array that no matmul reads.
  void prepare_adapters(int rank) {
    uint64_t seed = 8 * (ranks_ + rank_);
    adapters_ = {{arrays_, matmul(MatmulResult::kOutputs, weights_, {kGate, kUp}), rank, seed},
                 {arrays_, matmul(MatmulResult::kOutputs, weights_, {kDown}), rank, seed + 4}};
    int values = kMatrices * rank * (hidden_ + inner_);
    adapters_lending_ = lending(weights_, {kDown});
    adapters_lending_.expert_bytes = 2 * values;
    adapters_lending_.own[0] = floats(experts_, values);
    adapters_lending_.spare[0] = floats(experts_, values);
  }

  void lend_adapters(bool adds_gradients) const {
    Lending lending = adapters_lending_;
    lending.adds_gradients = adds_gradients;
    if (way_ != Way::kMatmulsAlone) run_alone(lending);
  }

  void route() const {
    Caller counting = caller_;
    counting.collective = CallKind::kLending;  // Any name keeps it from the low-latency algorithm.
    moe::launch(counting, count_);
    moe::launch(balance_, caller_.stream);
    if (is_packed_)
      find_leading_ranks(balance_.slot_ids, tokens_, top_k_, 2 * experts_, dispatch_.ids,
                         caller_.stream);
    Dispatch dispatch = dispatch_;
    if (way_ == Way::kSeparateCalls)
      dispatch.payload.fields[0] = plain_field(x_, arrived_x_, row_bytes());
    moe::launch(caller_, dispatch);
    if (is_packed_) {
      find_own_slots(arrived_ids_, arrivals_, top_k_, dispatch_.route.expert_counts,
                     rank_ * 2 * experts_, own_slots_, caller_.stream);
    }
    mma::launch(sort_, caller_.stream);
  }

  void forward() const {
    mma::GroupedMatmul up = matmul(MatmulResult::kOutputs, weights_, {kGate, kUp});
    up.inputs = arrived_x_, up.input_tokens = sort_.row_tokens;
    up.outputs[0] = hidden_values_[0], up.outputs[1] = hidden_values_[1];
    up.activation.kind = ActivationKind::kSwiglu, up.activated = activated_;
    mma::GroupedMatmul down = matmul(MatmulResult::kOutputs, weights_, {kDown});
    down.inputs = activated_, down.outputs[0] = terms_;

    Fetch fetch{arrivals(), x_, arrived_x_, lending(weights_, {kGate, kUp, kDown}), 2};
    if (adapters_.empty()) {
      run(fetch, up);
      run(sums(factors_, y_), down);
    } else {
      lend_adapters(/*adds_gradients=*/false);
      run(fetch, adapters_[0].added_to(up));
      mma::launch(adapters_[1].narrowing_for(down), caller_.stream);
      run(sums(factors_, y_), adapters_[1].added_to(down));
    }
  }

  void backward() const {
    bool exchanges = way_ != Way::kMatmulsAlone;
    if (exchanges)
      gather_sums(factors_, sort_.row_choices, rows_, 1, 0, row_factors_, caller_.stream);
    mma::GroupedMatmul differentiate = matmul(MatmulResult::kInputs, weights_, {kDown});
    differentiate.inputs = activated_;
    differentiate.outputs[0] = arrived_dy_, differentiate.output_tokens = sort_.row_tokens;
    differentiate.activation.kind = ActivationKind::kSwiglu;
    differentiate.row_weights = row_factors_, differentiate.dots = dots_;
    mma::GroupedMatmul of_rows = matmul(MatmulResult::kInputs, weights_, {kGate, kUp});
    of_rows.inputs = terms_;
    mma::GroupedMatmul of_up = matmul(MatmulResult::kWeights, gradients_, {kGate, kUp});
    of_up.inputs = arrived_x_, of_up.input_tokens = sort_.row_tokens;
    for (int i : {kGate, kUp}) {
      differentiate.hidden[i] = hidden_values_[i];
      differentiate.hidden_gradients[i] = of_rows.outputs[i] = of_up.outputs[i] = d_hidden_[i];
    }
    mma::GroupedMatmul of_down = matmul(MatmulResult::kWeights, gradients_, {kDown});
    of_down.inputs = activated_;
    of_down.outputs[0] = arrived_dy_, of_down.output_tokens = sort_.row_tokens;

    if (adapters_.empty()) {
      std::pair first{of_down, lending(gradients_, {kDown})},
          last{of_up, lending(gradients_, {kGate, kUp})};
      if (inner_ >= kInnerWidthThatHidesSums) std::swap(first, last);
      run(Fetch{arrivals(), dy_, arrived_dy_, lending(weights_, {kDown}), 1}, differentiate);
      run(lending(weights_, {kGate, kUp}), first.first);
      run(first.second, of_rows);
      run(sums(nullptr, dx_), last.first);
      if (exchanges) run_alone(last.second);
    } else {
      lend_adapters(/*adds_gradients=*/false);
      run(Fetch{arrivals(), dy_, arrived_dy_, lending(weights_, {kDown, kGate, kUp}), 1},
          adapters_[1].added_to(differentiate));
      mma::launch(adapters_[0].narrowing_for(of_rows), caller_.stream);
      run(sums(nullptr, dx_), adapters_[0].added_to(of_rows));
      for (const auto& both :
           {adapters_[0].in_place_of(of_up), adapters_[1].in_place_of(of_down)}) {
        for (const mma::GroupedMatmul& matmul : both) mma::launch(matmul, caller_.stream);
      }
      lend_adapters(/*adds_gradients=*/true);
    }
    if (!exchanges) return;
    gather_sums(dots_, sort_.choice_rows, arrivals_ * top_k_, ceil_div(inner_, kChunkColumns),
                rows_, choice_dots_, caller_.stream);
    moe::launch(caller_, combine(choice_dots_, FloatType::kFloat32, 4 * top_k_, d_factors_));
  }

  template <class Exchange>
  void run(const Exchange& exchange, const mma::GroupedMatmul& matmul) const {
    if (way_ == Way::kFused || way_ == Way::kFusedInTurn)
      return moe::launch(caller_, Fused{exchange, matmul, window_counts_});
    bool is_separate = way_ == Way::kSeparateCalls;
    bool gives_terms = std::is_same_v<Exchange, SendSums> && matmul.computed_rows() == terms_;
    if (is_separate && !gives_terms) run_alone(exchange);
    mma::launch(matmul, caller_.stream);
    if (is_separate && gives_terms) run_alone(exchange);
  }

  void run_alone(const Lending& lending) const { moe::launch(caller_, lending); }

  void run_alone(const Fetch& fetch) const {
    run_alone(fetch.lending);
    if (fetch.x == x_) return;  // It came with the dispatch.
    moe::launch(caller_, Redispatch{dispatch_.placement,
                                    {1, {plain_field(fetch.x, fetch.arrived, row_bytes())}}});
  }

  void run_alone(const SendSums& sums) const {
    mma::launch(mma::SumByToken{sums.type, arrivals_, top_k_, rows_, hidden_, terms_,
                                sort_.choice_rows, sums.weights, sums_},
                caller_.stream);
    moe::launch(caller_, combine(sums_, sums.type, row_bytes(), sums.out));
  }

  Combine combine(const void* y, FloatType type, int64_t row_bytes, char* out) const {
    return {dispatch_.placement,
            {type, Wire::kPlain},
            {},
            row_bytes,
            static_cast<const char*>(y),
            nullptr,
            nullptr,
            out,
            ~uint64_t{0}};
  }

  SortedArrivals arrivals() const {
    return {tokens_,     top_k_,   arrivals_,         rows_,
            row_bytes(), origins_, sort_.choice_rows, sort_.row_tokens};
  }

  // It stages in the memory in which the separate calls keep their sums, which has the same size.
  SendSums sums(const float* factors, char* out) const {
    return {arrivals(), FloatType::kBfloat16, terms_, factors, dispatch_.placement.ranks, sums_,
            out};
  }

  Lending lending(const Matrix* matrices, std::initializer_list<int> chosen) const {
    Lending lending{balance_.spare_experts,
                    experts_,
                    experts_,
                    0,
                    matrix_bytes(),
                    FloatType::kBfloat16,
                    /*adds_gradients=*/matrices == gradients_,
                    {},
                    {}};
    for (int i : chosen) {
      lending.own[lending.matrices] = matrices[i].own;
      lending.spare[lending.matrices++] = matrices[i].spare;
    }
    return lending;
  }

  mma::GroupedMatmul matmul(MatmulResult result, const Matrix* matrices,
                            std::initializer_list<int> chosen) const {
    bool is_down = *chosen.begin() == kDown;
    mma::GroupedMatmul matmul{};
    matmul.result = result;
    matmul.type = FloatType::kBfloat16;
    matmul.rows = matmul.expected_rows = rows_;
    matmul.input_width = is_down ? inner_ : hidden_;
    matmul.output_width = is_down ? hidden_ : inner_;
    matmul.group_sizes = sort_.group_sizes;
    matmul.members.assign(2, {experts_, {}});
    for (int i : chosen) {
      matmul.members[0].weights[matmul.projections] = matrices[i].own;
      matmul.members[1].weights[matmul.projections++] = matrices[i].spare;
    }
    matmul.tokens = arrivals_;
    matmul.sms = sms_;
    matmul.tile_counter = tile_counter_;
    return matmul;
  }

  Arrays& arrays_;
  int ranks_, rank_, tokens_, top_k_, experts_, hidden_, inner_, sms_;
  int rows_ = tokens_ * top_k_;
  bool is_packed_ = ranks_ > top_k_;
  int arrivals_ = tokens_ * staging_rows(top_k_, ranks_);
  Caller caller_;
  Way way_;

  Dispatch count_, dispatch_;
  Balance balance_;
  mma::SortChoices sort_;
  int32_t *own_slots_, *arrived_ids_ = integers(arrivals_ * top_k_),
                       *origins_ = integers(arrivals_);
  int32_t* tile_counter_ = integers(mma::GroupedMatmul::most_counters(2 * experts_, rows_));
  uint32_t* window_counts_ = arrays_.make<uint32_t>(kRowWindows);

  // A factor is the router's weight of a choice.
  float *factors_ = arrays_.make<float>(arrivals_ * top_k_),
        *row_factors_ = arrays_.make<float>(rows_);
  float* dots_ = arrays_.make<float>(ceil_div(inner_, kChunkColumns) * rows_);
  float* choice_dots_ = arrays_.make<float>(arrivals_ * top_k_);
  char* d_factors_ = arrays_.make<char>(rows_ * sizeof(float));

  Matrix weights_[kMatrices], gradients_[kMatrices];
  std::vector<LayerAdapter> adapters_;  // None, or that of the gate and up, and that of down.
  Lending adapters_lending_;
  char *x_ = floats(tokens_, hidden_), *y_ = floats(tokens_, hidden_);
  char *dx_ = floats(tokens_, hidden_), *dy_ = floats(tokens_, hidden_);
  char *arrived_x_ = floats(arrivals_, hidden_), *arrived_dy_ = floats(arrivals_, hidden_);
  char *terms_ = floats(rows_, hidden_), *sums_ = floats(arrivals_, hidden_);
  char* activated_ = floats(rows_, inner_);
  char* hidden_values_[2] = {floats(rows_, inner_), floats(rows_, inner_)};
  char* d_hidden_[2] = {floats(rows_, inner_), floats(rows_, inner_)};
};

}  // namespace moe::bench
