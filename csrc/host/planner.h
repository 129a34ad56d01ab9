// Sequoia's dynamic programme: the static tree of each size and depth with the most expected tokens.
#pragma once

#include <cmath>
#include <cstdint>
#include <deque>
#include <stdexcept>
#include <vector>

namespace specops {

class TreePlanner {
 public:
  // `acceptance[b]` is the chance that a node's b-th child is the accepted one.
  TreePlanner(const std::vector<double>& acceptance, int max_nodes, int max_depth)
      : nodes_(checked(max_nodes, 1)),
        depth_(checked(max_depth, 0)),
        width_(int(acceptance.size())),
        best_((depth_ + 1) * (nodes_ + 1), {-INFINITY, 0}),
        last_child_((depth_ + 1) * width_ * (nodes_ + 1)) {
    for (int depth = 0; depth <= depth_; ++depth) best_[at(depth, 1)] = {1, 0};
    for (int depth = 1; depth <= depth_; ++depth) {
      // By size, the best tree whose root has exactly `child` children. Adding one leaves the others as they were.
      std::vector<double> fewer(nodes_ + 1, -INFINITY), more(fewer);
      fewer[1] = 1;
      for (int child = 0; child < width_; ++child, fewer.swap(more)) {
        for (int size = 1; size <= nodes_; ++size) {
          more[size] = -INFINITY;
          for (int under = 1; under < size - child; ++under) {
            const double subtree = best_[at(depth - 1, under)].tokens;
            if (subtree == -INFINITY) break;  // so is every larger one
            const double tokens = fewer[size - under] + acceptance[child] * subtree;
            if (tokens > more[size]) more[size] = tokens, last_child_[at(depth * width_ + child, size)] = under;
          }
          if (more[size] > best_[at(depth, size)].tokens) best_[at(depth, size)] = {more[size], child + 1};
        }
      }
    }
  }

  // Of the best tree with exactly `size` nodes and at most `depth` levels under its root; -inf if there is none.
  double tokens(int size, int depth) const {
    if (size < 1 || size > nodes_ || depth < 0 || depth > depth_) throw std::out_of_range("no such tree was planned");
    return best_[at(depth, size)].tokens;
  }

  // That tree, level by level.
  std::vector<int> parents(int size, int depth) const {
    if (tokens(size, depth) == -INFINITY) throw std::invalid_argument("no tree has that size and depth");
    struct Subtree {
      int size, depth;
    };
    std::vector<int> parents{-1};
    std::deque<Subtree> subtrees{{size, depth}};
    for (int node = 0; node < size; ++node) {
      const Subtree own = subtrees[node];
      const int children = best_[at(own.depth, own.size)].children;
      parents.insert(parents.end(), children, node);
      subtrees.resize(parents.size());
      for (int child = children - 1, left = own.size; child >= 0; --child) {
        const int under = last_child_[at(own.depth * width_ + child, left)];
        subtrees[parents.size() - children + child] = {under, own.depth - 1}, left -= under;
      }
    }
    return parents;
  }

 private:
  struct Best {
    double tokens;
    int children;
  };

  static int checked(int count, int least) {
    if (count < least || count > 4096) throw std::invalid_argument("a tree's size or depth is out of range");
    return count;
  }

  size_t at(size_t row, int size) const { return row * (nodes_ + 1) + size; }

  const int nodes_, depth_, width_;
  std::vector<Best> best_;       // [depth, size]
  std::vector<int> last_child_;  // [depth, children - 1, size]: the size of the last child's subtree
};

}  // namespace specops
