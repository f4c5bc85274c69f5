#include "arguments.h"
#include "ops.h"

namespace gq::ops {
namespace {

// The kind of cell, and how many gates it has.
std::pair<Cell, int64_t> read_mode(const std::string& mode) {
  if (mode == "lstm") return {Cell::lstm, 4};
  if (mode == "gru") return {Cell::gru, 3};
  if (mode == "rnn_tanh") return {Cell::rnn_tanh, 1};
  if (mode == "rnn_relu") return {Cell::rnn_relu, 1};
  fail("unknown mode '", mode, "'");
}

const int64_t* read_batch_sizes(Tensor& batch_sizes, int64_t batch, int64_t rows) {
  GQ_CHECK(batch_sizes.dtype() == DType::int64 && batch_sizes.dim() == 1,
           "batch_sizes must be an int64 vector");
  const int64_t* sizes = batch_sizes.dense<int64_t>();
  for (int64_t step = 0; step < batch_sizes.numel(); ++step) {
    GQ_CHECK(
        sizes[step] >= 0 && sizes[step] <= batch && sizes[step] <= rows,
        "batch_sizes must fall from at most the state's batch and add up to the rows of gates");
    batch = sizes[step];
    rows -= batch;
  }
  GQ_CHECK(rows == 0, "batch_sizes must add up to the rows of gates");
  return sizes;
}

using Results = std::tuple<Tensor, Tensor, Tensor>;

// A checked call whose results are yet to be computed. It points into the call's arguments.
struct Direction {
  Results results() {
    return {converted(std::move(output), dtype), converted(std::move(hidden), dtype),
            converted(std::move(cell), dtype)};
  }

  Recurrence problem;
  Tensor output, hidden, cell;
  DType dtype;
};

Direction read_direction(Tensor& gates, OptionalTensor& batch_sizes, Tensor& hidden,
                         OptionalTensor& cell, GQ_WEIGHT_PARAMETERS, std::string& mode,
                         bool reverse, int64_t group_size, OptionalTensor& rotation) {
  const auto [kind, gate_count] = read_mode(mode);
  check_float(gates, "gates");
  check_float(hidden, "hidden");
  GQ_CHECK(hidden.dim() == 2, "hidden must have shape [batch, size], not ", hidden.shape());
  const int64_t batch = hidden.size(0), size = hidden.size(1);
  GQ_CHECK(bool(cell) == (kind == Cell::lstm) && (!cell || cell.has_shape({batch, size})),
           "an LSTM, and only an LSTM, takes a cell state, shaped like hidden");
  if (cell) check_float(cell, "cell");
  const Weight packed = read_weight(weight, weight_scale, weight_blocks, bias, size);
  const int64_t width = gate_count * size;
  GQ_CHECK(packed.out_features == width, "weight must have ", width, " rows for mode ", mode);
  GQ_CHECK(gates.dim() == (batch_sizes ? 2 : 3) && gates.size(-1) == width &&
               (batch_sizes || gates.size(1) == batch),
           "gates ", gates.shape(), " do not fit hidden ", hidden.shape());

  const DType dtype = gates.dtype();
  const int64_t* sizes =
      batch_sizes ? read_batch_sizes(batch_sizes, batch, gates.size(0)) : nullptr;
  const int64_t steps = batch_sizes ? batch_sizes.numel() : gates.size(0);
  const int64_t group = read_group_size(group_size, packed);
  Tensor output = Tensor::empty(with_last(gates.shape(), size), DType::float32);
  Tensor last_hidden = hidden.copy_as(DType::float32);
  Tensor last_cell = cell ? cell.copy_as(DType::float32) : Tensor::empty({0}, DType::float32);
  const Recurrence problem{kind,
                           gates.dense<float>(),
                           sizes,
                           steps,
                           batch,
                           group,
                           reverse,
                           packed,
                           last_hidden.data<float>(),
                           cell ? last_cell.data<float>() : nullptr,
                           output.data<float>(),
                           read_rotation(rotation, size)};
  return {problem, std::move(output), std::move(last_hidden), std::move(last_cell), dtype};
}

void call_pair(const Step& step, Frame& frame) {
  auto first = step_calls::arguments_for(read_direction, step.parts[0].operands, frame);
  auto second = step_calls::arguments_for(read_direction, step.parts[1].operands, frame);
  Direction both[] = {std::apply(read_direction, first), std::apply(read_direction, second)};
  gq::recurrent({both[0].problem, both[1].problem});
  for (Direction& direction : both) {
    Results results = direction.results();
    step_calls::keep(frame, results);
  }
}

}  // namespace

Results recurrent(Tensor& gates, OptionalTensor& batch_sizes, Tensor& hidden, OptionalTensor& cell,
                  GQ_WEIGHT_PARAMETERS, std::string& mode, bool reverse, int64_t group_size,
                  OptionalTensor& rotation) {
  Direction direction = read_direction(gates, batch_sizes, hidden, cell, weight, weight_scale,
                                       weight_blocks, bias, mode, reverse, group_size, rotation);
  gq::recurrent({direction.problem});
  return direction.results();
}
GQ_DEFINE_STEP_OP(recurrent)

}  // namespace gq::ops

const gq::StepKind gq::kRecurrentPair{"recurrent", ops::call_pair};
