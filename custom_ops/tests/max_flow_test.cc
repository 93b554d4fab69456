#include "custom_ops/max_flow.h"

#include <cmath>
#include <numeric>

#include "custom_ops/tests/test_runner.h"

namespace agriseg::test {
namespace {

// All values are integers, so every comparison is exact.
template <class Graph>
struct Network {
  Network(const Graph& graph, Random& random) : graph(graph), flow(graph, 0, graph.nodes()) {
    Redraw(random);
  }

  void Redraw(Random& random) {
    const int range = 1 + random.DrawBelow(20), bias = random.DrawBelow(3);
    excess.clear(), capacity.clear();
    for (int p = 0; p < graph.nodes(); ++p)
      excess.push_back(random.DrawOneIn(3) ? 0 : random.DrawBelow(19) - 9 - bias);
    for (int arc = 0; arc < graph.GetFirstArc(graph.nodes()); ++arc)
      capacity.push_back(random.DrawBelow(range));
  }

  void Solve() {
    std::vector<int> sources, loads(graph.nodes());
    for (int p = 0; p < graph.nodes(); ++p) {
      if (excess[p] > 0) sources.push_back(p);
    }
    flow.Solve(sources, [&](int p) {
      CHECK(++loads[p] == 1);
      graph.ForEachArc(p, [&](Arc arc) { flow.SetCapacity(arc.index, capacity[arc.index]); });
      return excess[p];
    });
  }

  template <class IsOnSourceSide>
  float ComputeCutValue(IsOnSourceSide on_source_side) const {
    float cut = 0;
    for (int p = 0; p < graph.nodes(); ++p) {
      cut += std::max(on_source_side(p) ? -excess[p] : excess[p], 0.0f);
      graph.ForEachArc(p, [&](Arc arc) {
        cut += on_source_side(p) && !on_source_side(arc.head) ? capacity[arc.index] : 0;
      });
    }
    return cut;
  }

  // Checks that the flow is feasible and equals the cut, which proves both optimal. Returns their value.
  float CheckFlowEqualsCut() const {
    float absorbed = 0;
    for (int p : flow.loaded()) {
      float sent = 0;
      graph.ForEachArc(p, [&](Arc arc) {
        CHECK(flow.GetFlow(arc.index) <= capacity[arc.index]);
        CHECK(flow.GetFlow(arc.index) == 0 || flow.GetFlow(arc.index) == -flow.GetFlow(arc.reverse_index));
        sent += flow.GetFlow(arc.index);
      });
      CHECK(std::min(excess[p], 0.0f) <= sent && sent <= std::max(excess[p], 0.0f));
      absorbed += std::max(-sent, 0.0f);
    }
    CHECK(absorbed == ComputeCutValue([&](int p) { return flow.IsOnSourceSide(p); }));
    return absorbed;
  }

  const Graph& graph;
  MaxFlow<Graph> flow;
  std::vector<float> excess, capacity;
};

EdgeList DrawGraph(Random& random, int nodes, int edges) {
  std::vector<int32_t> endpoints(2 * edges);
  for (int32_t& end : endpoints) end = random.DrawBelow(nodes);
  return EdgeList(nodes, edges, endpoints.data(), nullptr);
}

TEST(SourceSideIsTheSmallestOfTheMinimumCuts) {
  ForEachSeed(500, [](Random& random) {
    const int nodes = 1 + random.DrawBelow(8);
    const EdgeList graph = DrawGraph(random, nodes, random.DrawBelow(20));
    Network network(graph, random);
    network.Solve();
    const float value = network.CheckFlowEqualsCut();
    for (int subset = 0; subset < 1 << nodes; ++subset) {
      const float cut = network.ComputeCutValue([&](int p) { return subset >> p & 1; });
      CHECK(cut >= value);
      for (int p = 0; p < nodes; ++p)
        CHECK(cut > value || subset >> p & 1 || !network.flow.IsOnSourceSide(p));
    }
  });
}

template <class Graph>
void CheckRepeatedSolves(const Graph& graph, Random& random) {
  Network network(graph, random);
  for (int round = 0; round < 3; ++round, network.Redraw(random))
    network.Solve(), network.CheckFlowEqualsCut();
}

TEST(FlowEqualsCutOnLargerGraphsAndWhenReused) {
  ForEachSeed(40, [](Random& random) {
    const int width = 1 + random.DrawBelow(40), nodes = width * (1 + random.DrawBelow(40));
    CheckRepeatedSolves(Grid(nodes, width, nullptr), random);
    CheckRepeatedSolves(DrawGraph(random, nodes, 2 * nodes), random);
    CheckRepeatedSolves(DrawGraph(random, 20, 600), random);  // Over 32 arcs per node.
  });
}

TEST(LoadsOnlyWhatFlowReaches) {
  const Grid grid(10000, 100, nullptr);
  MaxFlow flow(grid, 0, grid.nodes());
  flow.Solve({5050}, [&](int p) {
    grid.ForEachArc(p, [&](Arc arc) { flow.SetCapacity(arc.index, 5); });
    return p == 5050 ? 3.0f : -1.0f;
  });
  CHECK(flow.loaded().size() == 4);
}

}  // namespace
}  // namespace agriseg::test
