#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace stoker {

// The shares of the sources from some point of a run on. They add up to 1.
struct Stage {
  int64_t from_tokens = 0;
  std::vector<double> shares;
};

// How a split's stream divides into sources, and how much of each is trained on.
struct Mixture {
  struct Source {
    std::string name;
    int64_t first = 0;  // in the stream
    int64_t tokens = 0;
  };

  std::vector<Source> sources;
  std::vector<Stage> stages;  // the first is from token 0
};

// For the log: each source's share of the first `rows` rows, and how many of its epochs that makes.
// With 0 rows, for a run whose length is not known, the shares at the start.
std::string describe(const Mixture& mixture, int64_t context, int64_t rows);

// A share as a whole number, so that rounding cannot make two machines or two spellings differ.
int64_t parts_of(double share);

// Deals a run's rows out to the sources. It keeps no state and draws no lots: any stretch of a
// stage has each source's share to within a few rows.
class RowDealer {
 public:
  struct Row {
    size_t source;
    int64_t number;  // among that source's rows
  };

  RowDealer(const std::vector<Stage>& stages, int64_t context);

  Row deal(int64_t row) const;

  // By source, how many of the first `rows` rows it gives.
  std::vector<int64_t> counts(int64_t rows) const;

 private:
  struct Stretch {
    int64_t first_row;
    std::vector<int64_t> parts;
    std::vector<int64_t> before;  // the counts of the earlier stages
  };

  std::vector<Stretch> stretches_;
};

}  // namespace stoker
