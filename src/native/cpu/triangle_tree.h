// A tree of boxes around triangles, for distances, winding numbers and rays.
#pragma once

#include <vector>

#include "prelude.h"

namespace fusefield::cpu {

class TriangleTree {
 public:
  static constexpr int max_neighbours = 32;

  // `corners` has nine numbers for each triangle. There is at least one.
  TriangleTree(const float* corners, int n_triangles);

  // The `k` nearest triangles in their order, and the place on the first that is nearest.
  void nearest(const float* points, i64 n, int k, i64* triangles, float* feet, int n_threads) const;
  void windings(const float* points, i64 n, float* results, int n_threads) const;
  // A ray that hits nothing gets the triangle -1.
  void first_hits(const float* origins, const float* directions, i64 n, i64* triangles,
                  int n_threads) const;

 private:
  struct Triangle {
    float corners[3][3];
    int number;
  };
  // Its first child follows it. A leaf has no second.
  struct Node {
    float low[3], high[3];
    int first, count, second_child;
  };
  // How a node's triangles look from afar: the first two terms of their solid angle's series.
  struct FarField {
    float centre[3], squared_reach, normal[3], moments[3][3];
  };

  int build(int first, int count);
  FarField far_field_of(const Node& node) const;
  // Visits leaves' triangles, nearer boxes first, while `distance_to` a box is below `limit`.
  template <typename DistanceTo, typename Visit>
  void search(const DistanceTo& distance_to, const double& limit, const Visit& visit) const;
  float winding(const float* point) const;

  std::vector<Triangle> triangles_;
  std::vector<Node> nodes_;
  std::vector<FarField> far_fields_;
};

}  // namespace fusefield::cpu
