// Merges suffix matches and recycled guesses into one chance for each token that might come next.
//
// The chances are a softmax over the candidates and "none of them", linear in a few features. Every emitted token is a
// gradient step, so the weights follow the model and the text at hand.
#pragma once

#include <cmath>
#include <numeric>

#include "host/recycler.h"
#include "host/suffix_index.h"

namespace specops {

class Predictor {
 public:
  enum Feature {
    kBias,
    kMatched,
    kMatchLength,  // log of the longest
    kMatchCount,   // log
    kMatchShare,   // of all matches, long ones counting more
    kOwnPrompt,
    kOwnOutput,
    kNoise,     // what verify will add to this token's logit
    kRecycled,  // for each order: the probability, its root, and whether a row exists that lacks the token
    kFeatures = kRecycled + 3 * Recycler::kOrders,
  };
  using Features = std::array<float, kFeatures>;

  struct Candidate {
    int token;
    float chance;
    Features features;
  };

  struct Query {
    Context context;
    int sequence, prompt_length;
    float temperature;
    uint64_t noise_key;
  };

  std::vector<Candidate> predict(const Query& query, const SuffixIndex& index, const Recycler& recycler) const {
    std::vector<Candidate> candidates;
    add_matches(query, index, candidates);
    add_guesses(query, recycler, candidates);
    float total = 1;
    for (auto& [token, chance, features] : candidates) {
      features[kBias] = 1;
      if (query.temperature > 0) {
        const float noise = gumbel(token_bits(query.noise_key, uint32_t(token)));
        features[kNoise] = std::min(query.temperature, 1.0f) * (noise - 1);
      }
      const float score = std::inner_product(features.begin(), features.end(), weights.begin(), 0.0f);
      total += chance = std::exp(std::min(score, 30.0f));
    }
    for (Candidate& candidate : candidates) candidate.chance /= total;
    return candidates;
  }

  void learn(const std::vector<Candidate>& candidates, int emitted) {
    for (const auto& [token, chance, features] : candidates) {
      for (int i = 0; i < kFeatures; ++i) weights[i] += kRate * (float(token == emitted) - chance) * features[i];
    }
  }

  Features weights = {-2.9f, 0.5f, 1.2f,  0.3f, 1.6f,  0.6f, -0.5f, 0.8f, 0.2f,
                      1.9f,  0,    -0.1f, 1.3f, -0.3f, 0.1f, 1.5f,  -0.3f};

 private:
  static constexpr float kRate = 0.02f;

  static Features& features_of(int token, std::vector<Candidate>& candidates) {
    for (Candidate& candidate : candidates) {
      if (candidate.token == token) return candidate.features;
    }
    return candidates.emplace_back(Candidate{token, 0, {}}).features;
  }

  static void add_matches(const Query& query, const SuffixIndex& index, std::vector<Candidate>& candidates) {
    float votes = 0;
    index.for_each_match(query.context, [&](const SuffixIndex::Match& match) {
      Features& features = features_of(match.next, candidates);
      const float length = float(match.length);
      features[kMatched] = 1;
      features[kMatchLength] = std::max(features[kMatchLength], std::log(length));
      features[kMatchCount] += 1;
      features[kMatchShare] += length * length;
      votes += length * length;
      if (match.sequence == query.sequence)
        features[match.position < query.prompt_length ? kOwnPrompt : kOwnOutput] = 1;
    });
    for (Candidate& candidate : candidates) {
      candidate.features[kMatchCount] = std::log(candidate.features[kMatchCount]);
      candidate.features[kMatchShare] /= votes;
    }
  }

  static void add_guesses(const Query& query, const Recycler& recycler, std::vector<Candidate>& candidates) {
    bool has_row[Recycler::kOrders] = {};
    for (int order = 0; order < Recycler::kOrders; ++order) {
      const Recycler::Guesses* guesses = recycler.find(query.context, order + 1);
      if (!(has_row[order] = guesses)) continue;
      for (const auto& [token, probability] : *guesses) {
        if (probability > 0) features_of(token, candidates)[kRecycled + 3 * order] = probability;
      }
    }
    for (Candidate& candidate : candidates) {
      for (int order = 0; order < Recycler::kOrders; ++order) {
        float* features = &candidate.features[kRecycled + 3 * order];
        features[1] = std::sqrt(features[0]);
        features[2] = has_row[order] && features[0] == 0;
      }
    }
  }
};

}  // namespace specops
