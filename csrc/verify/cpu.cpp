// The passes that walk.h needs, on the CPU. They go over a row a piece at a time, whatever its type.
#include <algorithm>
#include <functional>
#include <vector>

#include "common/convert.h"
#include "common/threads.h"
#include "verify/walk.h"

namespace specops::SPECOPS_ISA {
namespace {

constexpr int kPiece = 512;
constexpr int kStride = 4 * kLanes;  // tokens between two branches of a scan; pieces are padded to it
// Partial results are joined chunk by chunk in order, so threads cannot change a sum.
constexpr int kChunk = 16 * kPiece;

struct Piece {
  int first, count, padded;
  alignas(64) float values[kPiece];

  Floats at(int i) const { return load(values + i); }
  Words tokens(int i) const { return lane_indices() + uint32_t(first + i); }

  void read(const char* row, Dtype type, int size, float padding) {
    const int present = greater(0, lesser(count, size - first));
    const int64_t bytes = float_bytes(type);
    if (present) {
      prefetch(row, (first + 2 * kPiece) * bytes, kPiece * bytes);
      read_row(row + first * bytes, type, present, values);
    }
    for (int i = present; i < padded; ++i) values[i] = padding;
  }
};

// kStride logits, in registers.
struct Group {
  Floats at[4];

  SPECOPS_FORCE_INLINE Floats top() const { return vmax(vmax(at[0], at[1]), vmax(at[2], at[3])); }
};

Floats log_weights(const Law& law, Floats logits, float scale) { return vmin(logits - law.top, Floats{}) * scale; }

Floats weights(const Law& law, Floats logits) {
  return logits >= law.floor ? vexp2(log_weights(law, logits, law.scale * kLog2E)) : Floats{};
}

Floats noise_bounds(uint64_t key, Words tokens) {
  return gumbel_bound(to_floats(Ints(to_floats(Ints(token_bits(key, tokens) >> 1)))));
}

class CpuRows {
 public:
  CpuRows(const Verify& args, bool threaded) : args_(args), threaded_(threaded) {}

  template <class Test>
  static int first_where(int from, int end, Test test) {
    while (from < end && !test(from)) ++from;
    return lesser(from, end);
  }
  static bool writes() { return true; }
  int rejected(int index) const { return rejected_[index]; }
  void reject(int index, int token) {
    rejected_.resize(index);
    rejected_.push_back(token);
  }

  Ranked peak(int64_t row) const {
    // First the piece that holds the maximum, then its place there.
    const Ranked best = reduce(Ranked(0), greater<Ranked>, [&](Piece& piece, Ranked& best) {
      Floats top = splat(-INFINITY);
      uint32_t nans = 0;
      scan_logits(row, piece, [&](int, const Group& logits) SPECOPS_INLINE_LAMBDA {
        top = vmax(top, logits.top());
        nans |= nan_bits(logits.at[0], logits.at[1]) | nan_bits(logits.at[2], logits.at[3]);
      });
      if (nans) best = kSawNan;
      if (lane_bits(top > score_of(best))) best = ranked(lane_max(top), piece.first);
    });
    if (best == kSawNan || best == 0) return best;
    Piece piece;
    place(piece, token_of(best));
    read_logits(row, piece);
    int i = 0;
    while (i + 1 < piece.count && piece.values[i] != score_of(best)) ++i;
    return ranked(score_of(best), piece.first + i);
  }

  // Keeps the logits over a threshold that rises to the k-th largest so far whenever the buffer fills.
  float kth_largest(const Law& law, int k) {
    float threshold = law.floor;
    logits_.clear();
    const auto trim = [&] {
      std::nth_element(logits_.begin(), logits_.begin() + (k - 1), logits_.end(), std::greater<float>());
      logits_.resize(k);
      threshold = logits_.back();
    };
    for_each_piece(0, args_.vocabulary, [&](Piece& piece) {
      read_logits(law.row, piece);
      for (int i = 0; i < piece.padded; i += kLanes) {
        for_each_bit(lane_bits(piece.at(i) > threshold), [&](int lane) { logits_.push_back(piece.values[i + lane]); });
      }
      if (logits_.size() >= 2 * size_t(k)) trim();
    });
    if (logits_.size() >= size_t(k)) trim();
    return threshold;
  }

  // A radix selection by mass, among the tokens that are not too light to be on the edge.
  float nucleus_floor(const Law& law, float top_p) {
    const double total = mass(law, INFINITY).total;
    const float least = float((1 - double(top_p)) * total / args_.vocabulary);  // all below this sum to the part cut
    candidates_.resize(args_.vocabulary + kStride);
    size_t count = 0;
    for_each_piece(0, args_.vocabulary, [&](Piece& piece) {
      read_logits(law.row, piece);
      for (int i = 0; i < piece.padded; i += kLanes) {
        const Floats weight = weights(law, piece.at(i));
        for_each_bit(lane_bits(weight >= least),
                     [&](int lane) { candidates_[count++] = {order_key(piece.values[i + lane]), weight[lane]}; });
      }
    });
    double wanted = top_p * total;
    uint32_t edge = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
      double bins[4][256] = {};  // four copies, as neighbours tend to share a bin
      for (size_t i = 0; i < count; ++i) bins[i % 4][candidates_[i].key >> shift & 255] += candidates_[i].weight;
      uint32_t chosen = 0;
      double above = 0, chosen_mass = 0;
      for (int bin = 255; bin >= 0 && above + chosen_mass < wanted; --bin) {
        const double in_bin = bins[0][bin] + bins[1][bin] + bins[2][bin] + bins[3][bin];
        if (in_bin > 0) above += chosen_mass, chosen = bin, chosen_mass = in_bin;
      }
      wanted -= above;
      edge |= chosen << shift;
      size_t kept = 0;
      for (size_t i = 0; i < count; ++i) {
        candidates_[kept] = candidates_[i];
        kept += (candidates_[i].key >> shift & 255) == chosen;
      }
      count = kept;
    }
    return from_order_key(edge);
  }

  Mass mass(const Law& law, float pivot) const {
    return weigh(law, pivot, [law](Floats logits) SPECOPS_INLINE_LAMBDA { return weights(law, logits); });
  }

  // Rough weights settle all but about 1 draw in 100, at half the cost. A float's pattern, read as a number, is within
  // 6.2% of linear in its logarithm.
  bool is_in_nucleus(const Law& law, float logit, float top_p) const {
    constexpr double kMostError = 1.07;
    if (const float factor = law.scale * kLog2E * 0x1p23f; factor <= FLT_MAX) {
      const Mass rough = weigh(law, logit, [law, factor](Floats logits) SPECOPS_INLINE_LAMBDA {
        const Floats pattern = vmax((logits - law.top) * factor + 127 * 0x1p23f, splat(0x1p23f));
        return logits >= law.floor ? Floats(__builtin_convertvector(pattern, Ints)) : Floats{};
      });
      // The slack covers the rounding of the sums, which matters as top_p nears 1.
      const double above = rough.above * (1 - double(top_p)), rest = (rough.total - rough.above) * top_p;
      const double slack = rough.total * 1e-5;
      if (above * kMostError + slack < rest) return true;
      if (rest * kMostError + slack < above) return false;
    }
    return mass(law, logit).is_within(top_p);
  }

  Ranked draw(const Law& law, uint64_t key) const {
    return reduce(law.perturbed(law.top, law.best, key), greater<Ranked>, [&, law, key](Piece& piece, Ranked& best) {
      // Below this logit, no noise is large enough to win.
      const float hopeless = fminf(law.top, law.top + (score_of(best) - kMaxGumbel - 1) / law.scale);
      const float floor = fmaxf(law.floor, hopeless);
      const float to_beat = score_of(best);
      // The few tokens that might win are only listed here: a call inside the loop would cost it its registers.
      int hopeful[kPiece], count = 0;
      Words tokens = piece.tokens(0) - kStride;
      scan_logits(law.row, piece, [&](int i, const Group& logits) SPECOPS_INLINE_LAMBDA {
        tokens += kStride;
        if (!lane_bits(logits.top() >= floor)) return;
        Group bounds;
        SPECOPS_UNROLL for (int j = 0; j < 4; ++j) {
          const Floats noise = noise_bounds(key, tokens + uint32_t(j * kLanes));
          bounds.at[j] = log_weights(law, logits.at[j], law.scale) + noise;
        }
        if (__builtin_expect(!lane_bits(bounds.top() >= to_beat), 1)) return;
        SPECOPS_UNROLL for (int j = 0; j < 4; ++j) {
          for_each_bit(lane_bits((bounds.at[j] >= to_beat) & (logits.at[j] >= floor)),
                       [&](int lane) { hopeful[count++] = i + j * kLanes + lane; });
        }
      });
      for (int i = 0; i < count; ++i) {
        const int token = piece.first + hopeful[i];
        best = greater(best, law.perturbed(logit_at(args_, law.row, token), token, key));
      }
    });
  }

  double draft_mass(const Residual& residual) const {
    return reduce(0.0, std::plus<double>(), [&](Piece& piece, double& mass) {
      read_draft(residual, piece);
      mass += sum(piece, [&](int i) { return draft_weights(piece.at(i)); });
    });
  }

  double residual_mass(const Residual& residual) const {
    return reduce(0.0, std::plus<double>(), [&](Piece& piece, double& mass) {
      read_residual(residual, piece);
      mass += sum(piece, [&](int i) { return piece.at(i); });
    });
  }

  Ranked draw_residual(const Residual& residual, uint64_t key) const {
    return reduce(Ranked(0), greater<Ranked>, [&, key](Piece& piece, Ranked& best) {
      read_residual(residual, piece);
      // log(weight) + noise can reach the best score only if weight * 2^32 / bits reaches its exponential.
      const auto ratio_of = [](Ranked ranked) { return expf(score_of(ranked)) * (0.999f * 0x1p-31f); };
      float ratio = ratio_of(best);
      for (int i = 0; i < piece.padded; i += kLanes) {
        const Floats tails = to_floats(Ints(token_bits(key, piece.tokens(i)) >> 1));
        for_each_bit(lane_bits(piece.at(i) > tails * ratio), [&](int lane) {
          best = greater(best, perturbed_weight(piece.values[i + lane], piece.first + i + lane, key));
          ratio = ratio_of(best);
        });
      }
    });
  }

 private:
  struct Candidate {
    uint32_t key;
    float weight;
  };

  void place(Piece& piece, int first) const {
    piece.first = first;
    piece.count = lesser(kPiece, args_.vocabulary - first);
    piece.padded = int(round_up(piece.count, kStride));
  }

  template <class Visit>
  void for_each_piece(int begin, int end, Visit visit) const {
    Piece piece;
    for (int first = begin; first < end; first += kPiece) {
      place(piece, first);
      visit(piece);
    }
  }

  // Each chunk starts from `start`, which `join` must therefore absorb.
  template <class Result, class Join, class Visit>
  Result reduce(Result start, Join join, Visit visit) const {
    Result results[kMaxVocabulary / kChunk];
    const int64_t chunks = ceil_div(args_.vocabulary, kChunk);
    for_each_task(chunks, threaded_, [&](int64_t chunk) {
      Result result = start;
      for_each_piece(int(chunk * kChunk), int(lesser<int64_t>(args_.vocabulary, (chunk + 1) * kChunk)),
                     [&](Piece& piece) { visit(piece, result); });
      results[chunk] = result;
    });
    for (int64_t chunk = 0; chunk < chunks; ++chunk) start = join(start, results[chunk]);
    return start;
  }

  template <class Weight>
  Mass weigh(const Law& law, float pivot, Weight weight_of) const {
    const auto add = [](Mass a, Mass b) { return Mass{a.total + b.total, a.above + b.above}; };
    return reduce(Mass{0, 0}, add, [&, law, pivot, weight_of](Piece& piece, Mass& mass) {
      Floats total[2] = {}, above[2] = {};
      scan_logits(law.row, piece, [&](int, const Group& logits) SPECOPS_INLINE_LAMBDA {
        if (law.floor > -FLT_MAX && !lane_bits(logits.top() >= law.floor)) return;
        SPECOPS_UNROLL for (int j = 0; j < 4; ++j) {
          const Floats weight = weight_of(logits.at[j]);
          total[j % 2] += weight;
          above[j % 2] = logits.at[j] > pivot ? above[j % 2] + weight : above[j % 2];
        }
      });
      mass = add(mass, {lane_sum(total[0] + total[1]), lane_sum(above[0] + above[1])});
    });
  }

  template <class Values>
  static float sum(const Piece& piece, Values values) {
    Floats sums[4] = {};
    for (int i = 0; i < piece.padded; i += kStride) {
      SPECOPS_UNROLL for (int j = 0; j < 4; ++j) sums[j] += values(i + j * kLanes);
    }
    return lane_sum(sums[0] + sums[1] + (sums[2] + sums[3]));
  }

  static Floats draft_weights(Floats stored) { return Floats(Ints(stored) & (stored > 0) & (stored <= FLT_MAX)); }

  // Forbidden tokens become -inf, but a NaN stays: it marks the whole row.
  void read_logits(int64_t row, Piece& piece) const {
    piece.read(args_.logits(row), args_.logits.type, args_.vocabulary, -INFINITY);
    for (int i = 0; args_.allowed && i < piece.count; i += 32) {
      const uint32_t bits = uint32_t(args_.allowed(row, (piece.first + i) / 32));
      for (int j = 0; bits != ~0u && j < 32 && i + j < piece.count; j += kLanes) {
        const Floats logits = piece.at(i + j);
        store(piece.values + i + j, lanes_of(bits >> j) | (logits != logits) ? logits : splat(-INFINITY));
      }
    }
  }

  // Calls `visit(offset, group)` over a piece, straight from the row unless it needs masking or padding.
  template <class Visit>
  SPECOPS_FORCE_INLINE void scan_logits(int64_t row, Piece& piece, Visit visit) const {
    const bool staged = args_.allowed || piece.count < piece.padded;
    if (staged) read_logits(row, piece);
    const Dtype type = staged ? Dtype::float32 : args_.logits.type;
    const char* from =
        staged ? reinterpret_cast<char*>(piece.values) : args_.logits(row) + piece.first * float_bytes(type);
    with_dtype(type, [&](auto tag) SPECOPS_INLINE_LAMBDA {
      constexpr int kBytes = float_bytes(tag());
      for (int i = 0, end = piece.padded; i < end; i += kStride) {
        prefetch(from, (i + 2 * kPiece) * kBytes, kStride * kBytes);
        Group group;
        SPECOPS_UNROLL for (int j = 0; j < 4; ++j) group.at[j] = load_floats<tag()>(from, i + j * kLanes);
        visit(i, group);
      }
    });
  }

  void read_draft(const Residual& residual, Piece& piece) const {
    if (args_.draft_columns) {
      for (int i = 0; i < piece.padded; ++i) {
        piece.values[i] = i < piece.count ? draft_at(args_, residual.draft, piece.first + i) : 0;
      }
    } else {
      piece.read(residual.draft, args_.draft_probs.type, args_.draft_vocabulary, 0);
    }
    zero_rejected(residual, piece);
  }

  void read_residual(const Residual& residual, Piece& piece) const {
    Piece draft;
    place(draft, piece.first);
    read_draft(residual, draft);
    read_logits(residual.law.row, piece);
    const Law law = residual.law;
    const float root = residual.root;
    for (int i = 0; i < piece.padded; i += kLanes) {
      store(piece.values + i, vmax(weights(law, piece.at(i)) - draft_weights(draft.at(i)) * root * root, Floats{}));
    }
    zero_rejected(residual, piece);
  }

  void zero_rejected(const Residual& residual, Piece& piece) const {
    for (int i = 0; i < residual.rejected; ++i) {
      const int at = rejected_[i] - piece.first;
      if (at >= 0 && at < piece.count) piece.values[at] = 0;
    }
  }

  const Verify& args_;
  const bool threaded_;
  std::vector<int> rejected_;
  std::vector<float> logits_;
  std::vector<Candidate> candidates_;
};

void verify(const Verify& args) {
  const int64_t requests = args.batch.requests;
  // Threads take whole requests, unless that would leave half of them idle.
  const bool split_rows = args.vocabulary >= 4 * kChunk && 2 * requests <= thread_count();
  const bool share_requests = !split_rows && requests * (args.vocabulary + 256) * 4 > kBytesWorthThreads;
  share_tasks(requests, share_requests, [&](TaskQueue& queue) {
    CpuRows rows(args, split_rows);
    for (int64_t request; queue.take(request);) {
      Walk<CpuRows> walk(args, rows, request);
      walk.run([&](int64_t row, int depth) { return walk.decide(row, depth); });
    }
  });
}

}  // namespace
}  // namespace specops::SPECOPS_ISA

template <specops::Isa>
void specops::verify_cpu(const Verify& args) {
  SPECOPS_ISA::verify(args);
}
template void specops::verify_cpu<specops::Isa::SPECOPS_ISA>(const Verify&);
