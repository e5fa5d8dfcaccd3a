// The experts that the benchmark's tokens choose, and the rows that a layout then gives them.
#pragma once

#include <fstream>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "route/placement.h"

namespace moe::bench {

struct Choices {
  int ranks, experts, top_k, tokens;
  std::vector<std::vector<int32_t>> ids;  // By rank: [tokens, top_k].

  int local_experts() const { return (experts + ranks - 1) / ranks; }
  int per_rank() const { return tokens * top_k; }
  int rank_of(int32_t id) const { return id / local_experts(); }

  // The first expert gets `skew` times the mean load.
  void draw(int skew) {
    ids.assign(ranks, {});
    for (int rank = 0; rank < ranks; ++rank) {
      std::mt19937 random(rank);
      std::vector<int32_t> order(experts);
      std::iota(order.begin(), order.end(), 0);
      for (int token = 0; token < tokens; ++token) {
        for (int j = 0; j < top_k; ++j) std::swap(order[j], order[j + random() % (experts - j)]);
        ids[rank].insert(ids[rank].end(), order.begin(), order.begin() + top_k);
        // Of the tokens that did not choose the first expert, enough swap a choice for it.
        bool has_first = std::count(order.begin(), order.begin() + top_k, 0) != 0;
        if (!has_first && int(random() % (experts - top_k)) < (skew - 1) * top_k)
          ids[rank].back() = 0;
      }
    }
  }

  // The file holds int32 ids, [any number of tokens, top_k]. Each rank gets an equal run of them,
  // and starts its run again if it needs more.
  void read(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    if (!file) throw std::runtime_error("cannot open " + path);
    std::vector<int32_t> all;
    for (int32_t id; file.read(reinterpret_cast<char*>(&id), sizeof(id));) all.push_back(id);
    size_t run = all.size() / top_k / ranks * top_k;
    if (file.gcount() != 0 || all.size() % top_k != 0 || run == 0)
      throw std::runtime_error(path +
                               " must hold TOP_K int32 ids for each of RANKS or more tokens");
    for (int32_t id : all) {
      if (id < 0 || id >= experts)
        throw std::runtime_error(path + " has the id " + std::to_string(id) + ", beyond EXPERTS");
    }
    ids.assign(ranks, {});
    for (int rank = 0; rank < ranks; ++rank) {
      for (int i = 0; i < per_rank(); ++i) ids[rank].push_back(all[rank * run + i % run]);
    }
  }

  // The choices of the busiest rank's experts, over the mean of the ranks.
  double busiest_rank() const {
    std::vector<int> loads(ranks);
    for (const auto& own : ids) {
      for (int32_t id : own) ++loads[rank_of(id)];
    }
    return double(*std::max_element(loads.begin(), loads.end())) / per_rank();
  }

  // Each choice's row on its expert's rank, or -1 if it is dropped. By source rank.
  std::vector<std::vector<int>> rows(const Layout& layout) const {
    return layout.kind == LayoutKind::kPerRank ? per_rank_rows() : ragged_rows(layout.rows);
  }

 private:
  std::vector<std::vector<int>> per_rank_rows() const {
    std::vector<std::vector<int>> rows(ranks);
    for (int source = 0; source < ranks; ++source) {
      std::vector<int> counts(ranks), last_token(ranks, -1);
      for (int i = 0; i < per_rank(); ++i) {
        int rank = rank_of(ids[source][i]);
        counts[rank] += std::exchange(last_token[rank], i / top_k) != i / top_k;
        rows[source].push_back(source * tokens + counts[rank] - 1);
      }
    }
    return rows;
  }

  // A rank takes its choices by expert, source and token until it is full.
  std::vector<std::vector<int>> ragged_rows(int capacity) const {
    std::vector<int> next_row(experts + 1);
    for (const auto& own : ids) {
      for (int32_t id : own) ++next_row[id + 1];
    }
    for (int expert = 0; expert < experts; ++expert) {
      bool is_first = expert % local_experts() == 0;
      next_row[expert] = is_first ? 0 : next_row[expert] + next_row[expert - 1];
    }
    std::vector<std::vector<int>> rows(ranks);
    for (int source = 0; source < ranks; ++source) {
      for (int32_t id : ids[source]) {
        int row = next_row[id]++;
        rows[source].push_back(row < capacity ? row : -1);
      }
    }
    return rows;
  }
};

}  // namespace moe::bench
