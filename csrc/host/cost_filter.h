// A Kalman filter for how far a step's time is from the expected one.
//
// That time moves by a fifth with the machine's load and the texts' lengths, which is more than neighbouring sizes
// differ. So the log of the ratio is a level that drifts, plus a curve over the log of the rows that hardly does.
#pragma once

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <valarray>
#include <vector>

namespace specops {

class CostFilter {
 public:
  // The curve bends at these numbers of rows, which rise.
  explicit CostFilter(const std::vector<int>& sizes) : state_(sizes.size()), covariance_(sizes.size(), state_) {
    if (sizes.empty()) throw std::invalid_argument("a curve needs a size");
    for (const int size : sizes) knots_.push_back(std::log(size));
    for (size_t i = 1; i < knots_.size(); ++i) {
      for (size_t j = 1; j < knots_.size(); ++j) {
        const double distance = std::abs(knots_[i] + knots_[i - 1] - knots_[j] - knots_[j - 1]) / 2;
        covariance_[i][j] = kSlopeDoubt * kSlopeDoubt * std::exp(-distance / kSmoothness);
      }
    }
    first_doubt_ = covariance_;
    covariance_[0][0] = 100;
  }

  // The time of that many rows, over the expected one.
  double ratio(int rows) const { return std::exp((terms_of(rows) * state_).sum()); }

  // `expected` has the expected time at each of the sizes.
  void record(int rows, double measured_ratio, const std::vector<double>& expected) {
    if (expected.size() != knots_.size()) throw std::invalid_argument("each size must have an expected time");
    for (size_t i = 0; i < knots_.size(); ++i) covariance_[i] += (first_doubt_[i] - covariance_[i]) / kShelfLife;
    covariance_[0][0] += kDrift * kDrift * noise_;
    const Floats terms = terms_of(rows), gain = spread(terms);
    const double error = std::log(measured_ratio / ratio(rows));
    double variance = (terms * gain).sum() + noise_;
    const double surprise = error * error / variance;
    noise_ = std::max(noise_ * (1 + kNoiseGain * (std::min(surprise, 9.0) - 1)), kLeastNoise * kLeastNoise);
    variance *= std::max(1.0, std::sqrt(surprise) / 2);  // a stall counts for no more than two deviations
    state_ += gain * (error / variance);
    for (size_t i = 0; i < knots_.size(); ++i) covariance_[i] -= gain * (gain[i] / variance);
    for (size_t i = 1; i < knots_.size(); ++i) {  // more rows never cost less
      state_[i] = std::max(state_[i], std::log(expected[i - 1] / expected[i]) / (knots_[i] - knots_[i - 1]));
    }
  }

  // The standard deviation of the log of the time of `rows` over that of `beside`.
  double doubt(int rows, int beside) const {
    const Floats terms = terms_of(rows) - terms_of(beside);
    return std::sqrt(std::max((terms * spread(terms)).sum(), 0.0));
  }

 private:
  using Floats = std::valarray<double>;

  static constexpr double kSlopeDoubt = 0.35;  // a slope of 0 is free rows, and 1 is a step for each
  static constexpr double kSmoothness = 1;     // the distance, in log rows, over which slopes are alike
  static constexpr double kShelfLife = 300;    // steps
  static constexpr double kDrift = 0.4;        // of the level in a step, relative to the noise
  static constexpr double kFirstNoise = 0.07, kLeastNoise = 0.01, kNoiseGain = 0.1;

  // What the level, and each slope, counts for in the log of the ratio.
  Floats terms_of(int rows) const {
    Floats terms(1.0, knots_.size());
    const double at = std::log(rows);
    for (size_t i = 1; i < knots_.size(); ++i) terms[i] = std::clamp(at, knots_[i - 1], knots_[i]) - knots_[i - 1];
    return terms;
  }

  Floats spread(const Floats& terms) const {
    Floats product(knots_.size());
    for (size_t i = 0; i < knots_.size(); ++i) product[i] = (covariance_[i] * terms).sum();
    return product;
  }

  std::vector<double> knots_;
  Floats state_;  // the level, then how far each slope is from the expected one
  std::vector<Floats> covariance_, first_doubt_;
  double noise_ = kFirstNoise * kFirstNoise;
};

}  // namespace specops
