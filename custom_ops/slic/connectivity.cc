#include "custom_ops/slic/connectivity.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>
#include <vector>

namespace agriseg::slic {
namespace {

using IndexPairs = std::vector<std::pair<int, int>>;

// Disjoint sets, each represented by its lowest member.
class DisjointSets {
 public:
  explicit DisjointSets(size_t count) : parent_(count) { std::iota(parent_.begin(), parent_.end(), 0); }

  int Find(int item) {
    while (parent_[item] != item) item = parent_[item] = parent_[parent_[item]];
    return item;
  }

  void Unite(int first_index, int second_index) {
    first_index = Find(first_index), second_index = Find(second_index);
    parent_[std::max(first_index, second_index)] = std::min(first_index, second_index);
  }

  // Numbers the sets from 0 in order and returns each member's number. It consumes this object.
  std::vector<int> ToConsecutiveLabels() && {
    int count = 0;
    for (int item = 0; item < static_cast<int>(parent_.size()); ++item) {
      parent_[item] = parent_[item] == item ? count++ : parent_[parent_[item]];
    }
    return std::move(parent_);
  }

 private:
  std::vector<int> parent_;  // Never greater than the item itself.
};

// A run of pixels of one cluster within a row. It starts where the previous run ends.
struct Run {
  int end, cluster;
};

struct Runs {
  Runs(const LabImage& image, const int32_t* clusters) : row_starts(image.height + 1) {
    std::vector<Run> row(image.width + 1);
    for (int y = 0; y < image.height; ++y) {
      const int32_t* cluster = clusters + image.GetRowOffset(y);
      int count = 0;
      // Branch-free, because run ends are unpredictable.
      for (int x = 1; x < image.width; ++x) {
        row[count] = {x, cluster[x - 1]};
        count += cluster[x] != cluster[x - 1];
      }
      row[count++] = {image.width, cluster[image.width - 1]};
      items.insert(items.end(), row.begin(), row.begin() + count);
      row_starts[y + 1] = static_cast<int>(items.size());
    }
  }

  // Calls visit(upper, lower) for each pair of vertically adjacent runs.
  template <class Visit>
  void ForEachVerticalPair(Visit visit) const {
    for (size_t y = 1; y + 1 < row_starts.size(); ++y) {
      for (int upper = row_starts[y - 1], lower = row_starts[y]; upper < row_starts[y];) {
        visit(upper, lower);
        const int end_difference = items[upper].end - items[lower].end;
        upper += end_difference <= 0, lower += end_difference >= 0;
      }
    }
  }

  // Calls visit(run, y, start, end) for each run.
  template <class Visit>
  void ForEach(Visit visit) const {
    for (int y = 0; y + 1 < static_cast<int>(row_starts.size()); ++y) {
      for (int run = row_starts[y], x = 0; run < row_starts[y + 1]; x = items[run++].end)
        visit(run, y, x, items[run].end);
    }
  }

  std::vector<Run> items;
  std::vector<int> row_starts;  // The index of each row's first run, followed by the run count.
};

struct Component {
  float l = 0, a = 0, b = 0;  // Sums at first, and then means.
  int size = 0;
  bool kept = false;
};

std::vector<Component> ComputeComponentStatistics(const LabImage& image, const Runs& runs,
                                                  const std::vector<int>& component_by_run) {
  std::vector<Component> components(*std::max_element(component_by_run.begin(), component_by_run.end()) + 1);
  runs.ForEach([&](int run, int y, int start, int end) {
    float l = 0, a = 0, b = 0;
    for (size_t offset = image.GetRowOffset(y) + start; offset < image.GetRowOffset(y) + end; ++offset) {
      l += image.l[offset], a += image.a[offset], b += image.b[offset];
    }
    Component& component = components[component_by_run[run]];
    component.l += l, component.a += a, component.b += b, component.size += end - start;
  });
  for (Component& component : components)
    component.l /= component.size, component.a /= component.size, component.b /= component.size;
  return components;
}

// Marks up to `count` of the largest components as kept. Returns `count` minus the number marked.
int KeepLargest(std::vector<Component>& components, int count, int min_size) {
  IndexPairs large;
  for (int index = 0; index < static_cast<int>(components.size()); ++index) {
    if (components[index].size >= min_size) large.emplace_back(-components[index].size, index);
  }
  std::sort(large.begin(), large.end());
  large.resize(std::min<size_t>(large.size(), count));
  for (const auto& entry : large) components[entry.second].kept = true;
  return count - static_cast<int>(large.size());
}

// In each round, every group without a kept component merges with its most similar neighbour. That at least
// halves the number of such groups, and never merges two kept components. Up to `remaining_count` groups that
// reach `min_size` are also kept, or else a fine texture, which consists only of fragments, would become one
// region.
DisjointSets MergeFragments(std::vector<Component>& components, IndexPairs borders, int remaining_count,
                            int min_size) {
  constexpr float kNone = std::numeric_limits<float>::infinity();
  DisjointSets groups(components.size());
  std::vector<std::pair<float, int>> nearest;
  while (!borders.empty()) {
    nearest.assign(components.size(), {kNone, 0});
    for (const auto& [first_index, second_index] : borders) {
      const Component &p = components[first_index], &q = components[second_index];
      const float distance =
          (p.l - q.l) * (p.l - q.l) + (p.a - q.a) * (p.a - q.a) + (p.b - q.b) * (p.b - q.b);
      if (distance < nearest[first_index].first) nearest[first_index] = {distance, second_index};
      if (distance < nearest[second_index].first) nearest[second_index] = {distance, first_index};
    }
    std::vector<bool> is_fragment(components.size());
    for (size_t index = 0; index < components.size(); ++index) {
      is_fragment[index] = !components[index].kept && nearest[index].first != kNone;
    }
    for (int index = 0; index < static_cast<int>(components.size()); ++index) {
      if (!is_fragment[index]) continue;
      const int first_index = groups.Find(index), second_index = groups.Find(nearest[index].second);
      if (first_index == second_index) continue;
      const Component p = components[first_index], q = components[second_index];
      const float fraction = static_cast<float>(q.size) / (p.size + q.size);
      groups.Unite(first_index, second_index);
      components[std::min(first_index, second_index)] = {
          p.l + fraction * (q.l - p.l), p.a + fraction * (q.a - p.a), p.b + fraction * (q.b - p.b),
          p.size + q.size, p.kept || q.kept};
    }
    for (int index = 0; index < static_cast<int>(components.size()) && remaining_count > 0; ++index) {
      Component& component = components[index];
      if (!component.kept && component.size >= min_size && groups.Find(index) == index)
        component.kept = true, --remaining_count;
    }
    size_t unresolved_count = 0;
    for (const auto& border : borders) {
      const int first_index = groups.Find(border.first), second_index = groups.Find(border.second);
      if (first_index != second_index && !(components[first_index].kept && components[second_index].kept))
        borders[unresolved_count++] = {first_index, second_index};
    }
    borders.resize(unresolved_count);
  }
  return groups;
}

}  // namespace

void EnforceConnectivity(const LabImage& image, const int32_t* clusters, int count, int min_size,
                         int32_t* regions) {
  const Runs runs(image, clusters);
  DisjointSets connected_runs(runs.items.size());
  runs.ForEachVerticalPair([&](int upper, int lower) {
    if (runs.items[upper].cluster == runs.items[lower].cluster) connected_runs.Unite(upper, lower);
  });
  const std::vector<int> component_by_run = std::move(connected_runs).ToConsecutiveLabels();
  std::vector<Component> components = ComputeComponentStatistics(image, runs, component_by_run);
  const int remaining_count = KeepLargest(components, count, min_size);

  IndexPairs borders;
  const auto add_border = [&](int run, int other_run) {
    const int first_index = component_by_run[run], second_index = component_by_run[other_run];
    if ((first_index != second_index) & !(components[first_index].kept & components[second_index].kept))
      borders.emplace_back(first_index, second_index);
  };
  runs.ForEachVerticalPair(add_border);
  runs.ForEach([&](int run, int, int start, int) { add_border(run - (start > 0), run); });

  const std::vector<int> region_by_component =
      MergeFragments(components, std::move(borders), remaining_count, min_size).ToConsecutiveLabels();
  runs.ForEach([&](int run, int y, int start, int end) {
    std::fill_n(regions + static_cast<size_t>(y) * image.width + start, end - start,
                region_by_component[component_by_run[run]]);
  });
}

}  // namespace agriseg::slic
