#include "loss.h"

#include "fusefield/losses.cuh"
#include "names.h"

namespace fusefield::cpu {
namespace {

template <typename Loss>
double evaluate(const LossRows& rows, float* gradient) {
  double sum = 0;
  for (int first = 0; first < rows.n_rows * rows.width; first += rows.width) {
    float luminance = 0;
    for (int k = 0; Loss::uses_luminance && k < (rows.width >= 6 ? 6 : 3); ++k) {
      luminance += luminance_weight(k, rows.width) * rows.predictions[first + k];
    }
    for (int i = first; i < first + rows.width; ++i) {
      const float density = rows.pdf ? rows.pdf[i] : 1.f;
      const LossTerm term =
          Loss::evaluate(rows.predictions[i], rows.targets[i], density, luminance);
      sum += term.value;
      gradient[i] = term.gradient * rows.weight;
    }
  }
  return sum * rows.weight;
}

}  // namespace

LossFunction loss_named(const std::string& name) {
  return named<LossFunction>(name, {{"L2", evaluate<L2Loss>},
                                    {"RelativeL2", evaluate<RelativeL2Loss>},
                                    {"RelativeL2Luminance", evaluate<RelativeL2LuminanceLoss>},
                                    {"L1", evaluate<L1Loss>},
                                    {"RelativeL1", evaluate<RelativeL1Loss>},
                                    {"Mape", evaluate<MapeLoss>},
                                    {"Smape", evaluate<SmapeLoss>},
                                    {"CrossEntropy", evaluate<CrossEntropyLoss>},
                                    {"Variance", evaluate<VarianceLoss>},
                                    {"Huber", evaluate<HuberLoss>}});
}

}  // namespace fusefield::cpu
