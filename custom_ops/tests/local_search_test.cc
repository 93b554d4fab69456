#include <string>

#include "custom_ops/tests/random_energies.h"

namespace agriseg::test {
namespace {

// Small enough to enumerate every labelling.
EnergyConfig DrawEnumerableConfig(Random& random) {
  const int labels = DrawChoice(random, {1, 2, 2, 3, 3, 4, 9, 17}),
            height = 1 + random.DrawBelow(labels < 4 ? 3 : 2);
  EnergyConfig config =
      DrawConfig(random, height,
                 labels < 9 ? 1 + random.DrawBelow(labels == 2 ? 4 : 2) + (height < 3) : 3 / height, labels);
  if (!random.DrawOneIn(4)) config.tables = TableKind::kAny;
  return config;
}

TEST(ForestsAreSolvedExactlyWithAnyTables) {
  ForEachSeed(600, [](Random& random) {
    EnergyConfig config = DrawEnumerableConfig(random);
    config.forest = !config.grid;
    if (config.grid) (random.DrawOneIn(2) ? config.width : config.height) = 1;
    const Energy energy(config, random);
    const Labels labels = energy.Solve();
    CHECK(energy.FindBestDelta(labels) >= -GetTolerance(energy, labels));
    double gap;
    CHECK(energy.Solve({-1, 1}, &gap) == labels && gap == 0);
  });
}

TEST(TwoLabelsAreSolvedExactlyIfSwapsMakeEveryEdgeSubmodular) {
  ForEachSeed(200, [](Random& random) {
    EnergyConfig config = DrawConfig(random, 2 + random.DrawBelow(20), 2 + random.DrawBelow(20), 2);
    config.mixed = config.initial = false;
    const Energy submodular(config, random);
    const Labels best = submodular.Solve();

    Energy swapped(config, random);
    swapped.endpoints = submodular.endpoints, swapped.unary = submodular.unary;
    std::copy_n(submodular.present.get(), swapped.nodes, swapped.present.get());
    std::vector<int> swaps(swapped.nodes);
    for (int p = 0; p < swapped.nodes; ++p) {
      if ((swaps[p] = swapped.present[p] && random.DrawOneIn(2)))
        std::swap(swapped.unary[2 * p], swapped.unary[2 * p + 1]);
    }
    for (int edge = 0; edge < 2 * swapped.nodes; ++edge) {
      const int32_t* endpoints = &swapped.endpoints[2 * edge];
      const int index_mask = swapped.EdgeExists(edge) ? 2 * swaps[endpoints[0]] + swaps[endpoints[1]] : 0;
      for (int i = 0; i < 4; ++i) swapped.dense[4 * edge + i] = submodular.dense[4 * edge + (i ^ index_mask)];
    }
    Labels labels = swapped.Solve();
    for (int p = 0; p < swapped.nodes; ++p) labels[p] ^= swaps[p];
    CHECK(submodular.ComputeDelta(best, labels) <= GetTolerance(submodular, best) / 100);
  });
}

TEST(NoLabellingIsBelowTheBoundAndNearlyAllSmallEnergiesAreSolved) {
  int missed = 0, tight = 0, count = 0;
  ForEachSeed(600, [&](Random& random) {
    EnergyConfig config = DrawEnumerableConfig(random);
    if (random.DrawOneIn(4)) config.outlier_scale = DrawChoice(random, {1e-20f, 1e6f, 1e28f});
    if (random.DrawOneIn(4) && config.outlier_scale == 1)
      config.scale = DrawChoice(random, {0x1p-100f, 0x1p90f});
    const Energy energy(config, random);
    double gap;
    const Labels certified = energy.Solve({-1, 1}, &gap), labels = energy.Solve();
    const double tolerance = 1e-5 * energy.ComputeMagnitude(certified);
    CHECK(gap >= 0 && energy.FindBestDelta(certified) >= -gap - tolerance);
    ++count, tight += gap <= tolerance, missed += energy.FindBestDelta(labels) < -tolerance;
  });
  CHECK(missed <= count / 100 && tight >= count * 8 / 10);
}

TEST(NoSingleNodeChangeImprovesTheResultOnAnyInstructionSet) {
  ForEachSeed(150, [](Random& random) {
    const int labels = DrawChoice(random, {2, 3, 7, 8, 9, 16, 17, 40});
    EnergyConfig config =
        DrawConfig(random, 1 + random.DrawBelow(labels < 9 ? 30 : 6), 1 + random.DrawBelow(20), labels);
    config.tables = TableKind::kAny;
    Energy energy(config, random);
    if (random.DrawOneIn(2)) {  // One table per edge, which is read in place.
      for (size_t i = 0; i < energy.weights.size(); ++i)
        energy.weights[i] *= i % energy.K == i / energy.K % energy.K;
      energy.FillDense();
    }
    const Labels result = energy.Solve();
    CHECK(energy.ComputeDelta(energy.Solve({-1, 1, false, true}), result) <=
          GetTolerance(energy, result) / 100);
    CHECK(energy.FindBestSingleNodeDelta(result) >= -GetTolerance(energy, result) / 100);
    CHECK(energy.Solve({-1, 1, true}) == result);
  });
}

TEST(InfiniteCostsAreAvoidedOrReported) {
  int solved = 0, count = 0;
  ForEachSeed(600, [&](Random& random) {
    EnergyConfig config = DrawEnumerableConfig(random);
    const bool infinite_weights = random.DrawOneIn(2);
    if (infinite_weights) config.tables = TableKind(random.DrawBelow(3));
    Energy energy(config, random);
    for (float& weight : energy.weights)
      weight = infinite_weights && random.DrawOneIn(6) ? INFINITY : std::abs(weight);
    for (float& entry : energy.tables) entry = !infinite_weights && random.DrawOneIn(8) ? INFINITY : entry;
    energy.FillDense();
    ++count;
    try {
      const Labels labels = energy.Solve();
      CHECK(std::isfinite(energy.ComputeMagnitude(labels)));
      CHECK(energy.FindBestSingleNodeDelta(labels) >= -GetTolerance(energy, labels));
      CHECK(!infinite_weights || energy.FindBestMoveByEnumeration(labels) >= -GetTolerance(energy, labels));
      ++solved;
    } catch (const std::invalid_argument& error) {
      CHECK(std::string(error.what()).find("] forbids the labels") != std::string::npos);
      CHECK(!energy.HasFiniteLabelling());
    }
  });
  CHECK(solved > count / 2);
}

}  // namespace
}  // namespace agriseg::test
