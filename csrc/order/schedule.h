#pragma once

#include <cstdint>
#include <vector>

#include "order/hash.h"
#include "order/order.h"

namespace pyloader {

// One rank's samples for one step. Fillers repeat other samples, and come last.
struct BatchIndices {
  std::vector<uint64_t> indices, variants;
  size_t real = 0;                  // How many are not fillers.
  std::vector<uint64_t> keys = {};  // Each row's seed for its random transforms.

  // Turns `indices` from positions into sample indices, and fills in the rest. `key` is the epoch's key.
  void resolve(const Order& order, uint64_t key, bool keyed) {
    variants.assign(indices.size(), 0);
    keyed ? void(keys = indices) : keys.clear();  // Each key takes the place of its position.
    order.resolve(indices, variants);
    for (size_t row = 0; row < keys.size(); ++row) keys[row] = draw_key(key, indices[row], order.repeat(keys[row]));
  }
};

// The steps of one rank's loop. Its answers never change, and any number of threads may ask at once.
class Schedule {
 public:
  virtual ~Schedule() = default;

  virtual uint64_t steps() const = 0;

  // The first position that is left once all ranks have taken `steps` steps; the order's size after the last.
  virtual uint64_t position_after(uint64_t steps) const = 0;

  virtual const Order& order() const = 0;

  // Fills in this rank's positions for a step, in the place of its indices.
  virtual void place(uint64_t step, BatchIndices& batch) const = 0;

  // Fills in this rank's samples for a step. The keys stay empty unless `keyed`.
  void deal(uint64_t step, BatchIndices& batch, bool keyed = false) const {
    place(step, batch);
    batch.resolve(order(), key(), keyed);
  }

  // How many turns a later step may go back in a lane.
  virtual uint64_t reach() const { return 0; }

 private:
  virtual uint64_t key() const = 0;  // The epoch's.
};

}  // namespace pyloader
