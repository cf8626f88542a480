// The nodes of an encoding that only move and combine planes.
#include <algorithm>
#include <functional>

#include "encodings.h"
#include "loops.h"

namespace fusefield::cpu {
namespace {

void copy_planes(const float* from, int n_planes, int n_samples, float* to) {
  for (int k = 0; k < n_planes; ++k) {
    std::copy_n(from + k * block_size, n_samples, to + k * block_size);
  }
}

// `result` may be `a` or `b`.
template <typename Operation>
void combine(const float* a, const float* b, int n_planes, int n_samples, float* result) {
  for (int first = 0; first < n_planes * block_size; first += block_size) {
    for_each_lane(n_samples,
                  [=](int i) { result[first + i] = Operation{}(a[first + i], b[first + i]); });
  }
}

struct Filled : Encoding {
  const float value;

  Filled(int width, float value) : Encoding(width), value(value) {}

  void forward(const Tile& tile, float* values) const override {
    for (int k = 0; k < width; ++k) std::fill_n(values + k * block_size, tile.n_samples, value);
  }

  void backward(const Tile&, const float*) const override {}
};

struct GridFeatures : Encoding {
  const int offset;

  GridFeatures(int first_feature, int width)
      : Encoding(width), offset(first_feature * block_size) {}

  void forward(const Tile& tile, float* values) const override {
    copy_planes(tile.features + offset, width, tile.n_samples, values);
  }

  void backward(const Tile& tile, const float* upstream) const override {
    copy_planes(upstream, width, tile.n_samples, tile.dL_dfeatures + offset);
  }
};

struct Concatenation : Encoding {
  const std::vector<Node> children;

  Concatenation(int width, std::vector<Node> children)
      : Encoding(width), children(std::move(children)) {}

  void forward(const Tile& tile, float* values) const override {
    for (const Node& child : children) {
      child->forward(tile, values);
      values += child->width * block_size;
    }
  }

  void backward(const Tile& tile, const float* upstream) const override {
    for (const Node& child : children) {
      child->backward(tile, upstream);
      upstream += child->width * block_size;
    }
  }
};

template <typename Operation>
struct Reduction : Encoding {
  const std::vector<Node> children;

  explicit Reduction(std::vector<Node> given)
      : Encoding(given.at(0)->width), children(std::move(given)) {}

  void forward(const Tile& tile, float* values) const override {
    const Buffer<float> next(width * block_size);
    children[0]->forward(tile, values);
    for (size_t k = 1; k < children.size(); ++k) {
      children[k]->forward(tile, next.get());
      combine<Operation>(values, next.get(), width, tile.n_samples, values);
    }
  }
};

struct Sum : Reduction<std::plus<>> {
  using Reduction::Reduction;

  void backward(const Tile& tile, const float* upstream) const override {
    for (const Node& child : children) child->backward(tile, upstream);
  }
};

struct Product : Reduction<std::multiplies<>> {
  using Reduction::Reduction;

  void backward(const Tile& tile, const float* upstream) const override {
    const i64 size = width * block_size, count = children.size();
    const Buffer<float> factors(count * size), scaled(size);
    for (i64 k = 0; k < count; ++k) children[k]->forward(tile, factors.get() + k * size);
    for (i64 k = 0; k < count; ++k) {
      const float* so_far = upstream;
      for (i64 other = 0; other < count; ++other) {
        if (other == k) continue;
        const float* factor = factors.get() + other * size;
        combine<std::multiplies<>>(so_far, factor, width, tile.n_samples, scaled.get());
        so_far = scaled.get();
      }
      children[k]->backward(tile, so_far);
    }
  }
};

}  // namespace

Node constant(int width, float value) { return std::make_shared<Filled>(width, value); }

Node grid_features(int first_feature, int width) {
  return std::make_shared<GridFeatures>(first_feature, width);
}

Node concatenation(std::vector<Node> children) {
  int width = 0;
  for (const Node& child : children) width += child->width;
  return std::make_shared<Concatenation>(width, std::move(children));
}

Node sum(std::vector<Node> children) { return std::make_shared<Sum>(std::move(children)); }

Node product(std::vector<Node> children) { return std::make_shared<Product>(std::move(children)); }

}  // namespace fusefield::cpu
