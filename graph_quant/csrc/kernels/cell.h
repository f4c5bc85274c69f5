// One step of a recurrent cell for one sequence. The gates are in torch's order.
#pragma once

#include "activations.h"

namespace gq {
namespace {

void step_cell(Cell kind, const float* input_gates, const float* hidden_gates, int64_t size,
               float* hidden, float* cell) {
  for_lanes(size, [&](Lanes lanes) {
    const auto from_input = [&](int gate) { return lanes.read(input_gates + gate * size); };
    const auto from_hidden = [&](int gate) { return lanes.read(hidden_gates + gate * size); };
    const auto both = [&](int gate) { return from_input(gate) + from_hidden(gate); };
    Floats next;
    if (kind == Cell::lstm) {
      const Floats memory = sigmoid(both(1)) * lanes.read(cell) + sigmoid(both(0)) * tanh(both(2));
      lanes.write(cell, memory);
      next = sigmoid(both(3)) * tanh(memory);
    } else if (kind == Cell::gru) {
      const Floats candidate = tanh(from_input(2) + sigmoid(both(0)) * from_hidden(2));
      next = candidate + sigmoid(both(1)) * (lanes.read(hidden) - candidate);
    } else {
      next = kind == Cell::rnn_tanh ? tanh(both(0)) : relu(both(0));
    }
    lanes.write(hidden, next);
  });
}

}  // namespace
}  // namespace gq
