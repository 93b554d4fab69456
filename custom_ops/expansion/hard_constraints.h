// Hard constraints: infinite edge costs, which forbid pairs of labels.
#pragma once

#include <optional>
#include <vector>

#include "custom_ops/expansion/instance.h"

namespace agriseg::expansion {

// An instance in which a big-M cost, above all finite costs together, replaces each infinite edge cost.
class FiniteInstance {
 public:
  explicit FiniteInstance(const Instance& original);
  FiniteInstance(const FiniteInstance&) = delete;

  const Instance& instance() const { return instance_; }

  // Throws std::invalid_argument if a result contains a forbidden pair.
  void CheckResults() const;

 private:
  void ReplaceInSharedTables(float big_m);

  const Instance& original_;
  Instance instance_;
  std::vector<float> edge_values_;
  std::optional<SharedTables> shared_;
};

}  // namespace agriseg::expansion
