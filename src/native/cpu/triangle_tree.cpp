#include "triangle_tree.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "borrowed.h"

namespace fusefield::cpu {
namespace {

constexpr int triangles_per_leaf = 4;
constexpr int max_depth = 32;  // each level halves the triangles
constexpr i64 queries_per_task = 256;
// Beyond twice a node's radius, its far field keeps a winding number right to a few hundredths.
constexpr float reach_in_radii = 2;
constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr float pi = 3.14159265f;

struct Point {
  double x, y, z;
};

Point point_at(const float* p) { return {p[0], p[1], p[2]}; }
Point operator+(Point a, Point b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }
Point operator-(Point a, Point b) { return {a.x - b.x, a.y - b.y, a.z - b.z}; }
Point operator*(double s, Point a) { return {s * a.x, s * a.y, s * a.z}; }
double dot(Point a, Point b) { return a.x * b.x + a.y * b.y + a.z * b.z; }
Point cross(Point a, Point b) {
  return {a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x};
}
void store(Point a, float* p) { p[0] = a.x, p[1] = a.y, p[2] = a.z; }

// A triangle as it is seen from a point.
struct Corners {
  Point a, b, c;

  Corners(const float (&corners)[3][3], Point from)
      : a(point_at(corners[0]) - from),
        b(point_at(corners[1]) - from),
        c(point_at(corners[2]) - from) {}

  Point normal() const { return cross(b - a, c - a); }  // twice as long as the area
  Point centre() const { return 1. / 3 * (a + b + c); }

  // Whether the line along `direction` passes through it. An edge counts for both its triangles.
  bool is_pierced(Point direction) const {
    const double u = dot(direction, cross(a, b)), v = dot(direction, cross(b, c)),
                 w = dot(direction, cross(c, a));
    return (u >= 0 && v >= 0 && w >= 0) != (u <= 0 && v <= 0 && w <= 0);
  }

  Point nearest() const {
    const Point n = normal();
    if (dot(n, n) > 0 && is_pierced(n)) return dot(n, a) / dot(n, n) * n;
    Point best = a;
    for (const auto& [start, end] : {std::pair{a, b}, {b, c}, {c, a}}) {
      const Point edge = end - start;
      const double along = -dot(start, edge), length = dot(edge, edge);
      const Point p = along <= 0 ? start : along >= length ? end : start + along / length * edge;
      if (dot(p, p) < dot(best, best)) best = p;
    }
    return best;
  }

  // After Van Oosterom and Strackee.
  float solid_angle() const {
    const double la = sqrt(dot(a, a)), lb = sqrt(dot(b, b)), lc = sqrt(dot(c, c));
    return 2 * atan2f(dot(a, cross(b, c)),
                      la * lb * lc + dot(a, b) * lc + dot(b, c) * la + dot(c, a) * lb);
  }
};

template <typename Body>
void for_each_query(i64 n, int n_threads, const Body& body) {
  for_each_task(n_threads, (n + queries_per_task - 1) / queries_per_task, [&](i64 task) {
    const i64 first = task * queries_per_task;
    for (i64 i = first; i < std::min(first + queries_per_task, n); ++i) body(i);
  });
}

}  // namespace

TriangleTree::TriangleTree(const float* corners, int n_triangles) : triangles_(n_triangles) {
  for (int i = 0; i < n_triangles; ++i) {
    std::memcpy(triangles_[i].corners, corners + 9 * i64(i), sizeof Triangle::corners);
    triangles_[i].number = i;
  }
  build(0, n_triangles);
  far_fields_.reserve(nodes_.size());
  for (const Node& node : nodes_) far_fields_.push_back(far_field_of(node));
}

int TriangleTree::build(int first, int count) {
  const auto begin = triangles_.begin() + first, end = begin + count;
  const auto place = [](const Triangle& t, int axis) {
    return t.corners[0][axis] + t.corners[1][axis] + t.corners[2][axis];
  };
  Node node{{}, {}, first, count, 0};
  int widest = 0;
  float widest_spread = 0;
  for (int axis = 0; axis < 3; ++axis) {
    float low = infinity, high = -infinity, least = infinity, most = -infinity;
    for (auto t = begin; t != end; ++t) {
      for (const auto& corner : t->corners) {
        low = std::min(low, corner[axis]), high = std::max(high, corner[axis]);
      }
      least = std::min(least, place(*t, axis)), most = std::max(most, place(*t, axis));
    }
    node.low[axis] = low, node.high[axis] = high;
    if (most - least > widest_spread) widest = axis, widest_spread = most - least;
  }
  const int index = nodes_.size();
  nodes_.push_back(node);
  if (count > triangles_per_leaf) {
    std::nth_element(begin, begin + count / 2, end, [&](const Triangle& s, const Triangle& t) {
      return place(s, widest) < place(t, widest);
    });
    build(first, count / 2);
    const int second_child = build(first + count / 2, count - count / 2);
    nodes_[index].second_child = second_child;
  }
  return index;
}

TriangleTree::FarField TriangleTree::far_field_of(const Node& node) const {
  FarField field{};
  store(0.5 * (point_at(node.low) + point_at(node.high)), field.centre);
  Point normal{}, moments[3]{};
  double squared_radius = 0;
  for (int i = node.first; i < node.first + node.count; ++i) {
    const Corners t(triangles_[i].corners, point_at(field.centre));
    const Point n = 0.5 * t.normal(), centre = t.centre();
    normal = normal + n;
    moments[0] = moments[0] + centre.x * n;
    moments[1] = moments[1] + centre.y * n;
    moments[2] = moments[2] + centre.z * n;
    squared_radius = std::max({squared_radius, dot(t.a, t.a), dot(t.b, t.b), dot(t.c, t.c)});
  }
  field.squared_reach = reach_in_radii * reach_in_radii * squared_radius;
  store(normal, field.normal);
  for (int axis = 0; axis < 3; ++axis) store(moments[axis], field.moments[axis]);
  return field;
}

template <typename DistanceTo, typename Visit>
void TriangleTree::search(const DistanceTo& distance_to, const double& limit,
                          const Visit& visit) const {
  std::pair<float, int> waiting[max_depth + 1] = {{distance_to(nodes_[0]), 0}};
  for (int n_waiting = 1; n_waiting;) {
    const auto [distance, index] = waiting[--n_waiting];
    if (distance >= limit) continue;
    const Node& node = nodes_[index];
    if (node.second_child) {
      const std::pair one{distance_to(nodes_[index + 1]), index + 1},
          other{distance_to(nodes_[node.second_child]), node.second_child};
      const bool is_nearer = one.first < other.first;
      waiting[n_waiting++] = is_nearer ? other : one;
      waiting[n_waiting++] = is_nearer ? one : other;
    } else {
      for (int i = node.first; i < node.first + node.count; ++i) visit(triangles_[i]);
    }
  }
}

void TriangleTree::nearest(const float* points, i64 n, int k, i64* triangles, float* feet,
                           int n_threads) const {
  for_each_query(n, n_threads, [&](i64 query) {
    const float* p = points + 3 * query;
    i64* found = triangles + k * query;
    double squares[max_neighbours];
    std::fill_n(squares, k, infinity), std::fill_n(found, k, -1);
    const auto square_to = [&](const Node& node) {
      float sum = 0;
      for (int axis = 0; axis < 3; ++axis) {
        const float gap = std::max({node.low[axis] - p[axis], p[axis] - node.high[axis], 0.f});
        sum += gap * gap;
      }
      return sum;
    };
    search(square_to, squares[k - 1], [&](const Triangle& triangle) {
      const Point offset = Corners(triangle.corners, point_at(p)).nearest();
      const double square = dot(offset, offset);
      if (!(square < squares[k - 1])) return;
      int rank = k - 1;
      for (; rank && square < squares[rank - 1]; --rank) {
        squares[rank] = squares[rank - 1], found[rank] = found[rank - 1];
      }
      squares[rank] = square, found[rank] = triangle.number;
      if (!rank) store(point_at(p) + offset, feet + 3 * query);
    });
  });
}

float TriangleTree::winding(const float* point) const {
  float angle = 0;
  int waiting[max_depth + 1] = {0};
  for (int n_waiting = 1; n_waiting;) {
    const int index = waiting[--n_waiting];
    const FarField& field = far_fields_[index];
    const float r[] = {field.centre[0] - point[0], field.centre[1] - point[1],
                       field.centre[2] - point[2]};
    const auto along = [&](const float* v) { return r[0] * v[0] + r[1] * v[1] + r[2] * v[2]; };
    if (const float square = along(r); square > field.squared_reach) {
      const auto& m = field.moments;
      const float bent[] = {along(m[0]), along(m[1]), along(m[2])}, inverse = 1 / square;
      angle += (along(field.normal) + m[0][0] + m[1][1] + m[2][2] - 3 * along(bent) * inverse) *
               inverse * sqrtf(inverse);
    } else if (const Node& node = nodes_[index]; node.second_child) {
      waiting[n_waiting++] = node.second_child;
      waiting[n_waiting++] = index + 1;
    } else {
      for (int i = node.first; i < node.first + node.count; ++i) {
        angle += Corners(triangles_[i].corners, point_at(point)).solid_angle();
      }
    }
  }
  return angle / (4 * pi);
}

void TriangleTree::windings(const float* points, i64 n, float* results, int n_threads) const {
  for_each_query(n, n_threads, [&](i64 query) { results[query] = winding(points + 3 * query); });
}

void TriangleTree::first_hits(const float* origins, const float* directions, i64 n, i64* triangles,
                              int n_threads) const {
  for_each_query(n, n_threads, [&](i64 ray) {
    const float *origin = origins + 3 * ray, *direction = directions + 3 * ray;
    const auto entry_into = [&](const Node& node) {
      double entry = 0, exit = infinity;
      for (int axis = 0; axis < 3; ++axis) {
        double in = (double(node.low[axis]) - origin[axis]) / direction[axis],
               out = (double(node.high[axis]) - origin[axis]) / direction[axis];
        if (std::signbit(direction[axis])) std::swap(in, out);
        // A ray within one of the box's walls gives NaN, which must change nothing.
        if (in > entry) entry = in;
        if (out < exit) exit = out;
      }
      return float(entry <= exit * (1 + 1e-9) ? entry : infinity);
    };
    double first = infinity;
    triangles[ray] = -1;
    search(entry_into, first, [&](const Triangle& triangle) {
      const Corners t(triangle.corners, point_at(origin));
      if (!t.is_pierced(point_at(direction))) return;
      const double distance = dot(t.normal(), t.a) / dot(t.normal(), point_at(direction));
      if (distance > 0 && distance < first) first = distance, triangles[ray] = triangle.number;
    });
  });
}

}  // namespace fusefield::cpu
