// Merges suffix matches, recycled successors, runners-up and a corpus into one chance for each token that might come
// next.
//
// The chances are a softmax over the candidates and "none of them", linear in a few features. Every emitted token is a
// gradient step, so the weights follow the model and the text at hand.
#pragma once

#include <cmath>
#include <numeric>

#include "host/corpus_index.h"
#include "host/recycler.h"
#include "host/suffix_index.h"

namespace specops {

class Predictor {
 public:
  // Matches in the request's own text deserve more trust than those in others', so each kind has its own features.
  enum MatchFeature {
    kMatched,
    kLength,  // log of the longest
    kCount,   // log
    kShare,   // of that kind's matches, long ones counting more
    kMatchFeatures,
  };
  enum Feature {
    kBias,
    kNoise,  // what verify will add to this token's logit
    kInOwnOutput,
    kOwnText,
    kOtherText = kOwnText + int(kMatchFeatures),
    // For each order: the root of the probability, and whether a row exists that lacks the token.
    kRecycled = kOtherText + int(kMatchFeatures),
    kCorpus = kRecycled + 2 * Recycler::kOrders,  // the root of the probability
    kCorpusAlone,                                 // whether no other source has the token
    kRunnerUp,                                    // the root of the probability that it had in the last token's place
    kAfterRunnerUp,                               // the root of its share of what follows those runners-up
    kRunnersUpAlone,
    kFeatures,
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
    const CorpusIndex* corpus;        // or null
    Recycler::Successors runners_up;  // the target's likeliest tokens in the last token's place, where those are known
  };

  std::vector<Candidate> predict(const Query& query, const SuffixIndex& index, const Recycler& recycler) const {
    std::vector<Candidate> candidates;
    add_matches(query, index, candidates);
    add_successors(query, recycler, candidates);
    if (query.corpus) add_corpus(query, candidates);
    add_runners_up(query, index, recycler, candidates);
    float total = 1;
    for (auto& [token, chance, features] : candidates) {
      features[kBias] = 1;
      if (query.temperature > 0) {
        const float noise = gumbel(token_bits(query.noise_key, uint32_t(token)));
        features[kNoise] = std::min(query.temperature, 1.0f) * (noise - 1);
      }
      const float score = std::inner_product(features.begin(), features.end(), weights_.begin(), 0.0f);
      total += chance = std::exp(std::min(score, 30.0f));
    }
    for (Candidate& candidate : candidates) candidate.chance /= total;
    return candidates;
  }

  void learn(const std::vector<Candidate>& candidates, int emitted) {
    for (const auto& [token, chance, features] : candidates) {
      for (int i = 0; i < kFeatures; ++i) weights_[i] += kRate * (float(token == emitted) - chance) * features[i];
    }
  }

 private:
  static constexpr float kRate = 0.005f;

  // Fitted by maximum likelihood to three small chat models' answers, greedy and sampled, and rounded. The noise weighs
  // far less than it does in verify, as a candidate's logit is known only roughly.
  // clang-format off
  Features weights_ = {-2.4f, 0.4f, -1.3f,
                       0.3f, 1.0f, 0.7f, 1.7f,
                       -0.7f, 0.2f, 0.4f, 0.7f,
                       2.3f, -0.2f, 0.6f, -0.4f, 0.3f, -0.6f,
                       3.5f, -0.7f,
                       3.3f, 2.3f, -1.7f};
  // clang-format on

  static Features& features_of(int token, std::vector<Candidate>& candidates) {
    for (Candidate& candidate : candidates) {
      if (candidate.token == token) return candidate.features;
    }
    return candidates.emplace_back(Candidate{token, 0, {}}).features;
  }

  static void add_matches(const Query& query, const SuffixIndex& index, std::vector<Candidate>& candidates) {
    float votes[2] = {};
    index.for_each_match(query.context, [&](const SuffixIndex::Match& match) {
      const bool own = match.sequence == query.sequence;
      Features& all = features_of(match.next, candidates);
      float* features = &all[own ? kOwnText : kOtherText];
      const float length = float(match.length);
      features[kMatched] = 1;
      features[kLength] = std::max(features[kLength], std::log(length));
      features[kCount] += 1;
      features[kShare] += length * length;
      votes[own] += length * length;
      if (own && match.position >= query.prompt_length) all[kInOwnOutput] = 1;
    });
    for (Candidate& candidate : candidates) {
      for (const bool own : {false, true}) {
        float* features = &candidate.features[own ? kOwnText : kOtherText];
        if (features[kMatched] == 0) continue;
        features[kCount] = std::log(features[kCount]);
        features[kShare] /= votes[own];
      }
    }
  }

  static void add_successors(const Query& query, const Recycler& recycler, std::vector<Candidate>& candidates) {
    bool has_row[Recycler::kOrders] = {};
    for (int order = 0; order < Recycler::kOrders; ++order) {
      const Recycler::Successors* successors = recycler.find(query.context, order + 1);
      if (!(has_row[order] = successors)) continue;
      for (const auto& [token, probability] : *successors) {
        if (probability > 0) features_of(token, candidates)[kRecycled + 2 * order] = std::sqrt(probability);
      }
    }
    for (Candidate& candidate : candidates) {
      for (int order = 0; order < Recycler::kOrders; ++order) {
        float* features = &candidate.features[kRecycled + 2 * order];
        features[1] = has_row[order] && features[0] == 0;
      }
    }
  }

  static void add_corpus(const Query& query, std::vector<Candidate>& candidates) {
    for (const auto& [token, probability] : query.corpus->successors(query.context, Recycler::kWidth)) {
      const size_t known = candidates.size();
      Features& features = features_of(token, candidates);
      features[kCorpus] = std::sqrt(probability);
      features[kCorpusAlone] = candidates.size() > known;
    }
  }

  // These speak even after a token that was never seen. One that lost the last place often takes the next, as "dog"
  // does after "the big". And it is much like the winner, so what follows it may well follow that.
  static void add_runners_up(const Query& query, const SuffixIndex& index, const Recycler& recycler,
                             std::vector<Candidate>& candidates) {
    const size_t known = candidates.size();
    float votes = 0;
    for (const auto& [rival, probability] : query.runners_up) {
      if (!(probability > 0) || rival == query.context[0]) continue;
      const float weight = features_of(rival, candidates)[kRunnerUp] = std::sqrt(probability);
      const Context instead(std::vector{rival});
      std::vector<Recycler::Successor> following;
      if (const Recycler::Successors* row = recycler.find(instead, 1)) {
        following.assign(row->begin(), std::ranges::find(*row, 0.0f, &Recycler::Successor::probability));
      } else {
        index.for_each_match(instead, [&](const SuffixIndex::Match& match) { following.push_back({match.next, 0}); });
        for (Recycler::Successor& each : following) each.probability = 1 / float(following.size());
      }
      for (const auto& [token, share] : following) features_of(token, candidates)[kAfterRunnerUp] += weight * share;
      votes += following.empty() ? 0 : weight;
    }
    for (size_t at = 0; at < candidates.size(); ++at) {
      Features& features = candidates[at].features;
      if (votes) features[kAfterRunnerUp] = std::sqrt(features[kAfterRunnerUp] / votes);
      features[kRunnersUpAlone] = at >= known;
    }
  }
};

}  // namespace specops
