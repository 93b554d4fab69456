// Local search for energies that expansion moves solve poorly: those with a table that violates the triangle
// inequality. It also solves forests exactly and computes the lower bound.
//
// It starts from the result of the expansion moves, and accepts only changes that lower the energy
// (incumbent.h).
//
//  1. With two labels, one fusion with the opposite labelling is exact if swapping the labels at some nodes
//     makes every edge submodular (fusion_moves.h).
//  2. Message passing raises a lower bound and proposes labellings, each of which is fused with the incumbent
//     (relaxation.h). TRW-S passes, which find the optimum if the linear relaxation is tight, alternate with
//     max-product passes, which do better if it is loose. If the bound equals the energy, the labels are
//     optimal.
//  3. When the gap stops shrinking, or a large graph's energy stops decreasing, random forests of the nodes
//     near a conflict are solved exactly (forest_moves.h).
//  4. Iterated conditional modes runs until no single-node change lowers the energy.
#pragma once

#include "custom_ops/expansion/forest_moves.h"
#include "custom_ops/expansion/fusion_moves.h"
#include "custom_ops/expansion/relaxation.h"

namespace agriseg::expansion::AGRISEG_ISA {

class LocalSearch {
 public:
  LocalSearch(const PairwiseGraph& pairwise, Incumbent& incumbent)
      : pairwise_(pairwise),
        incumbent_(incumbent),
        fusion_(pairwise, incumbent),
        relaxation_(pairwise, incumbent.labels()) {}

  void Run() {
    constexpr int kMaxRounds = 64, kTrwsPasses = 4, kMaxProductPasses = 3, kMaxStalledRounds = 2,
                  kForestMoves = 3;
    constexpr double kMinGapReduction = 0.03;  // Per round, as a fraction of the gap.
    // After kVisitBudget visits (a few milliseconds), each round must contribute kMinRelativeGain of the
    // total energy decrease.
    constexpr int kVisitBudget = 40000;
    constexpr double kMinRelativeGain = 0.02;
    if (pairwise_.labels == 2 && fusion_.Fuse(GetOppositeLabels())) return;
    const double initial_energy = incumbent_.energy();
    double gap = INFINITY;
    for (int round = 0, stalled_rounds = 0; round < kMaxRounds && stalled_rounds < kMaxStalledRounds;
         ++round) {
      const double previous = incumbent_.energy();
      if (RaiseBound(kTrwsPasses)) return;
      for (int i = 0; i < kMaxProductPasses; ++i) visits_ += relaxation_.RunPass(GetRadius(), true);
      fusion_.Fuse(relaxation_.proposal());
      stalled_rounds = gap - GetGap() > kMinGapReduction * GetGap() ? 0 : stalled_rounds + 1;
      gap = GetGap();
      if (visits_ > kVisitBudget &&
          previous - incumbent_.energy() <= kMinRelativeGain * (initial_energy - incumbent_.energy()))
        break;
    }
    std::vector<int> active_nodes;
    for (int p : pairwise_.nodes) {
      if (relaxation_.IsActive(p)) active_nodes.push_back(p);
    }
    ForestMoves forests(pairwise_, incumbent_);
    for (int i = 0; i < kForestMoves; ++i) forests.ApplyMove(active_nodes);
  }

  // Passes messages until the bound converges. Returns the incumbent's energy minus the bound.
  double ComputeCertifiedGap() {
    constexpr int kRounds = 128, kPasses = 16;
    constexpr double kMinBoundIncrease = 0.001;  // Per round, as a fraction of the gap.
    bound_ = -INFINITY;
    for (int round = 0; round < kRounds; ++round) {
      const double previous = bound_;
      if (RaiseBound(kPasses) || bound_ - previous < kMinBoundIncrease * GetGap()) break;
    }
    return relaxation_.ComputeGap(incumbent_.labels());
  }

 private:
  double GetGap() const { return incumbent_.energy() - bound_; }

  // A persistent conflict needs a larger radius, but in a large graph that soon activates every node.
  int GetRadius() const {
    return pairwise_.nodes.size() < 4096 ? 2 + trws_passes_ / 4 : 1 + trws_passes_ / 8;
  }

  // Returns whether the incumbent is proven optimal.
  bool RaiseBound(int passes) {
    bool converged = false;
    for (int i = 0; i < passes && !converged; ++i, ++trws_passes_) {
      const int visits = relaxation_.RunPass(GetRadius(), false);
      visits_ += visits, converged = visits == 0;
    }
    fusion_.Fuse(relaxation_.proposal());
    bound_ = std::max(bound_, relaxation_.bound());
    return converged || GetGap() <= kRelativeTolerance * std::abs(incumbent_.energy());
  }

  Labels GetOppositeLabels() const {
    Labels opposite = incumbent_.labels();
    for (int p : pairwise_.nodes) opposite[p] ^= pairwise_.GetUnary(p)[opposite[p] ^ 1] < INFINITY;
    return opposite;
  }

  const PairwiseGraph& pairwise_;
  Incumbent& incumbent_;
  FusionMoves fusion_;
  Relaxation relaxation_;
  double bound_ = -INFINITY;  // The highest bound so far.
  int trws_passes_ = 0;
  int64_t visits_ = 0;
};

// Improves the instance's result, and computes its gap if requested. A forest's gap is 0.
__attribute__((noinline)) void RunLocalSearch(const Instance& instance, const PairwiseGraph& pairwise,
                                              bool is_forest) {
  Incumbent incumbent(pairwise, Labels(instance.result, instance.result + instance.nodes));
  if (is_forest) {
    ForestMoves(pairwise, incumbent).ApplyMove(pairwise.nodes);
  } else {
    LocalSearch search(pairwise, incumbent);
    search.Run();
    incumbent.RunIteratedConditionalModes();
    if (instance.gap) *instance.gap = search.ComputeCertifiedGap();
  }
  std::copy(incumbent.labels().begin(), incumbent.labels().end(), instance.result);
}

}  // namespace agriseg::expansion::AGRISEG_ISA
