// Expansion moves within a range of nodes. See solver.h.
#pragma once

#include "custom_ops/expansion/solver_state.h"

namespace agriseg::expansion::AGRISEG_ISA {

template <class Graph, class Costs>
class RegionSolver {
 public:
  // A row adjacent to another region is fixed: it keeps its labels and absorbs any flow. Regions therefore
  // share no memory and can be solved concurrently.
  RegionSolver(SolverState<Graph, Costs>& state, int begin, int end)
      : state_(state),
        graph_(state.graph),
        begin_(begin),
        end_(end),
        first_free_(begin == 0 ? begin : begin + graph_.max_offset()),
        end_free_(end == graph_.nodes() ? end : end - graph_.max_offset()),
        plane_size_((end - begin + kScanWidth - 1) / kScanWidth * kScanWidth),
        gains_(plane_size_ * state.stride / kLanes),
        marks_(plane_size_),
        flow_(graph_, begin, end) {}

  // Validates the region's input, initialises its labels and computes their gains. It processes a few rows at
  // a time, so that the input is read from memory only once.
  void Initialize(bool find_gains) {
    const int max_offset = graph_.max_offset(),
              block = (kInitializationBlock + max_offset - 1) / max_offset * max_offset;
    metric_ = true;
    for (int begin = begin_, screened_end = first_free_; begin < end_; begin += block) {
      const int end = std::min(begin + block, end_);
      metric_ &= state_.costs.ValidateEdges(graph_.GetFirstEdge(begin), graph_.GetFirstEdge(end));
      InitializeNodes(begin, end);
      const int ready_end = end == end_ ? end_free_ : end - max_offset;
      if (find_gains && screened_end < ready_end)
        ScreenNodes(screened_end, ready_end), screened_end = ready_end;
    }
    if (!metric_) state_.metric = false;
    if (find_gains) PropagateGains<false>(first_free_, end_free_);
    std::fill(marks_.begin(), marks_.end(), kClean);
  }

  // Makes the next RunSweeps recompute the gains of the nodes [begin, end).
  void MarkDirty(int begin, int end) {
    metric_ = state_.metric;
    for (int p = begin; p < end; ++p) marks_[p - begin_] = state_.labels[p] == kAbsent ? kClean : kDirty;
  }

  // Expands every label in turn until no node has a positive gain, or for `max_sweeps` sweeps.
  void RunSweeps() {
    PropagateGainsBothWays();
    const std::vector<int> order = SortLabelsByFrequency();
    bool changed = true;
    for (int64_t sweep = 0; changed && sweep != state_.instance.max_sweeps; ++sweep) {
      changed = false;
      for (int alpha : order) changed |= Expand(alpha);
    }
  }

 private:
  static constexpr int kInitializationBlock = 256, kScanWidth = 32;
  // Bits of `marks_`. A candidate's edges have no duals, so MayGain can rule it out.
  static constexpr uint8_t kClean = 0, kCandidate = 1, kDirty = 2;
  enum Direction { kNoPropagation, kForward, kBackward };  // By node index.

  __attribute__((flatten)) void InitializeNodes(int begin, int end) {
    const Instance& instance = state_.instance;
    ArgMinOfRows(state_.GetUnary(begin), instance.labels, end - begin, &state_.labels[begin]);
    for (int p = begin; (instance.present || instance.initial) && p < end; ++p)
      marks_[p - begin_] = state_.InitializeLabel(p, state_.labels[p]) ? kClean : kCandidate;
    bool is_valid =
        FindExtremes(state_.GetUnary(begin), size_t(end - begin) * instance.labels, INFINITY).within_limit;
    for (int p = begin; instance.initial && p < end; ++p) is_valid &= state_.labels[p] == instance.initial[p];
    if (!is_valid) CheckNodes(instance, begin, end);
  }

  // Computes the initial gains, skipping most nodes. Without duals, a node gains from its edges at most their
  // slack, which is their current cost minus their minimum.
  void ScreenNodes(int begin, int end) {
    if constexpr (std::is_same_v<Graph, EdgeList>) {
      ScreenNodesByEdges();
    } else if (metric_) {  // Edges between equal labels have no slack.
      graph_.MarkBoundaries(state_.labels.data(), begin, end, &marks_[begin - begin_]);
    } else {
      for (int p = begin; p < end; ++p) marks_[p - begin_] |= kCandidate;
    }
    PropagateGains<true>(begin, end);
  }

  // An edge list is a single region. Iterating over edges avoids inner loops of unpredictable length.
  __attribute__((flatten)) void ScreenNodesByEdges() {
    const Instance& instance = state_.instance;
    const uint8_t* labels = state_.labels.data();
    std::vector<float> slacks(instance.nodes);
    for (int edge = 0; edge < instance.edges; ++edge) {
      const int p = instance.endpoints[2 * edge], q = instance.endpoints[2 * edge + 1];
      if (p < 0 || labels[p] == kAbsent || labels[q] == kAbsent) continue;
      const float slack = state_.costs.GetCost(edge, labels[p], labels[q]) - state_.costs.GetMin(edge);
      slacks[p] += slack, slacks[q] += slack;
    }
    for (int p = 0; p < instance.nodes; ++p)
      marks_[p] = labels[p] != kAbsent && HasLabelWithinSlack(p, slacks[p]) ? kDirty : kClean;
  }

  // Visits the marked nodes of a range in one direction. Each pushes its gains to its later neighbours, which
  // marks them, and stays marked if some gain remains.
  template <bool kAscending>
  void PropagateGains(int begin, int end) {
    constexpr int kStep = kAscending ? 1 : -1;
    uint8_t* const marks = marks_.data();
    for (int i = (kAscending ? begin : end - 1) - begin_, remaining = end - begin; remaining > 0;
         i += kStep, --remaining) {
      while (remaining > 8 && !LoadWord(marks + (kAscending ? i : i - 7))) i += 8 * kStep, remaining -= 8;
      if (marks[i] == kClean) continue;
      const bool is_dirty = marks[i] & kDirty || MayGain(begin_ + i);
      marks[i] = is_dirty && VisitNode(begin_ + i, kAscending ? kForward : kBackward) ? kDirty : kClean;
    }
  }

  void PropagateGainsBothWays() {
    PropagateGains<true>(first_free_, end_free_);
    PropagateGains<false>(first_free_, end_free_);
    std::fill(marks_.begin(), marks_.end(), kClean);
  }

  __attribute__((flatten)) bool MayGain(int p) const {
    if (state_.labels[p] == kAbsent) return false;
    float slack = 0;
    graph_.ForEachArc(p, [&](Arc arc) {
      const auto endpoints = state_.GetEndpointLabels(p, arc);
      slack += state_.costs.GetCost(arc.edge, endpoints.a, endpoints.b) - state_.costs.GetMin(arc.edge);
    });
    return HasLabelWithinSlack(p, slack);
  }

  // Whether another label's unary at p exceeds the current label's by less than `slack`.
  bool HasLabelWithinSlack(int p, float slack) const {
    const int label = state_.labels[p], count = state_.instance.labels;
    const float* unary = state_.GetUnary(p);
    int candidate_count = 0;
    for (int alpha = 0; alpha < count; alpha += kLanes) {
      candidate_count += __builtin_popcount(
          GreaterMask(Broadcast(slack), LoadUpTo(unary + alpha, count - alpha) - Broadcast(unary[label])));
    }
    return candidate_count > (slack > 0);  // Excludes the current label.
  }

  // Computes p's gains and pushes them to its neighbours in `direction`. Returns whether a positive gain
  // remains.
  bool VisitNode(int p, Direction direction) {
    if constexpr (Costs::kMixed) {
      if (metric_)
        return DispatchOnGroupCount(state_.stride,
                                    [&](auto groups) { return VisitNode<true, groups>(p, direction); });
    }
    return VisitNode<false, 0>(p, direction);
  }

  template <bool kMetric, int kGroups>
  __attribute__((noinline, flatten)) bool VisitNode(int p, Direction direction) {
    const int stride = state_.stride;
    typename SolverState<Graph, Costs>::template Gains<kGroups> gains(stride);
    if (state_.template FindGains<kMetric>(p, gains) && direction != kNoPropagation) {
      const auto is_later = [&](Arc arc) {
        return direction == kForward ? Graph::IsAscending(p, arc) : Graph::IsDescending(p, arc);
      };
      int later_count = 0;
      graph_.ForEachArc(p, [&](Arc arc) { later_count += is_later(arc); });
      graph_.ForEachArc(p, [&](Arc arc) {
        if (is_later(arc))
          marks_[arc.head - begin_] |=
              kDirty * state_.template PushFlow<kMetric>(p, arc, 1.0f / later_count--, gains);
      });
    }
    unsigned any = 0;
    uint8_t* const gain_bits = &gains_[p - begin_];
    gains.amounts.ForEach([&](Lanes, unsigned alpha) {
      const unsigned bits = gain_bits[alpha / kLanes * plane_size_] = gains.GetPositiveMask(alpha);
      any_gains_[alpha / kLanes] |= bits, any |= bits;
    });
    return any;
  }

  static uint64_t LoadWord(const uint8_t* bytes) {
    uint64_t word;
    std::memcpy(&word, bytes, sizeof word);
    return word;
  }

  // Expanding frequent labels first prevents their nodes from passing through other labels.
  std::vector<int> SortLabelsByFrequency() const {
    int counts[kAbsent + 1] = {};
    const int step = (end_ - begin_) / 1024 | 1;
    for (int p = begin_; p < end_; p += step) ++counts[state_.labels[p]];
    std::vector<int> order(state_.instance.labels);
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(),
              [&](int a, int b) { return counts[a] != counts[b] ? counts[a] > counts[b] : a < b; });
    return order;
  }

  // Moves the nodes that gain by switching to α from `gains_` to `sources_`.
  void CollectSources(int alpha) {
    static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
    uint8_t* gains = &gains_[alpha / kLanes * plane_size_];
    const uint8_t bit = 1 << alpha % kLanes;
    const uint64_t bits = 0x0101010101010101u * bit;
    sources_.clear();
    any_gains_[alpha / kLanes] &= ~bit;
    for (const uint8_t *group = gains, *end = gains + plane_size_; group < end; group += kScanWidth) {
      if (!((LoadWord(group) | LoadWord(group + 8) | LoadWord(group + 16) | LoadWord(group + 24)) & bits))
        continue;
      uint32_t source_bits = 0;
      for (int i = 0; i < kScanWidth; i += 8) {
        // The product gathers the lowest bit of each byte in the top byte.
        source_bits |= ((LoadWord(group + i) & bits) >> alpha % kLanes) * 0x0102040810204080u >> 56 << i;
      }
      for (; source_bits; source_bits &= source_bits - 1) {
        const int index = (group - gains) + __builtin_ctz(source_bits);
        gains[index] &= ~bit;
        sources_.push_back(begin_ + index);
      }
    }
  }

  bool IsFree(int p) const { return first_free_ <= p && p < end_free_; }

  // Applies the optimal expansion move to α, if it lowers the energy.
  __attribute__((flatten)) bool Expand(int alpha) {
    if (!(any_gains_[alpha / kLanes] >> alpha % kLanes & 1)) return false;
    CollectSources(alpha);
    flow_.Solve(sources_, [&](int p) {
      if (!IsFree(p)) return -INFINITY;
      const auto set_capacity = [&](int arc, float capacity) { flow_.SetCapacity(arc, capacity); };
      return metric_ ? state_.template LoadNode<Costs::kMixed>(p, alpha, set_capacity)
                     : state_.template LoadNode<false>(p, alpha, set_capacity);
    });

    changed_.clear();
    const auto has_flow = [&](Arc arc) { return flow_.GetFlow(arc.index) > 0; };
    for (int p : flow_.loaded()) {
      if (!IsFree(p)) continue;
      if (flow_.IsOnSourceSide(p)) changed_.push_back(p);
      graph_.ForEachArcWhere(p, has_flow, [&](Arc arc) {
        const float flow = flow_.GetFlow(arc.index);
        metric_ ? state_.template StoreFlow<Costs::kMixed>(p, arc, alpha, flow)
                : state_.template StoreFlow<false>(p, arc, alpha, flow);
      });
    }
    const auto get_next_label = [&](int p) { return flow_.IsOnSourceSide(p) ? alpha : state_.labels[p]; };
    if (!state_.LowersEnergy(changed_, get_next_label)) return false;

    for (int p : changed_) state_.labels[p] = alpha;
    FindGainsAroundChanges();
    return true;
  }

  void FindGainsAroundChanges() {
    for (int p : changed_) marks_[p - begin_] = kDirty;
    for (size_t i = 0, switched = changed_.size(); i < switched; ++i) {
      graph_.ForEachArc(changed_[i], [&](Arc arc) {
        if (marks_[arc.head - begin_] || !IsFree(arc.head)) return;
        marks_[arc.head - begin_] = kDirty;
        changed_.push_back(arc.head);
      });
    }
    // Propagating again is worthwhile only if the flow reached many nodes.
    if (flow_.loaded().size() >= plane_size_ / 8) return PropagateGainsBothWays();
    for (int p : changed_) marks_[p - begin_] = kClean, VisitNode(p, kNoPropagation);
  }

  SolverState<Graph, Costs>& state_;
  const Graph& graph_;
  const int begin_, end_, first_free_, end_free_;
  const size_t plane_size_;
  bool metric_ = false;  // Whether every edge in the region is a metric.
  // [α / 8][node], bit α % 8. Between moves it is set wherever a free node gains by switching to α.
  std::vector<uint8_t> gains_;
  uint8_t any_gains_[kMaxGroups] = {};  // The union of the bits in `gains_`.
  std::vector<uint8_t> marks_;          // Nodes whose gains must be recomputed. All kClean between moves.
  MaxFlow<Graph> flow_;
  std::vector<int> sources_, changed_;
};

}  // namespace agriseg::expansion::AGRISEG_ISA
