// An activation, times a second input if there is one, as in SwiGLU.
#include "cpu/activation.h"

#include "common/arguments.h"
#include "cpu/elements.h"
#include "cpu/rows.h"

namespace ff {
namespace {

// Every matrix has a column stride of 1. The gradients are absent in a forward pass.
struct Gating {
  Matrix gate, up, out, d_out, d_gate, d_up;
  int64_t rows;
  int width;
  Activation activation;
};

template <class Element, class Activate>
void forward_rows(const Gating call, Share share, Activate activate) {
  for (int64_t r = share.begin; r < share.end; ++r) {
    const Row<Element, true> gate(call.gate, r), up(call.up, r), out(call.out, r);
    for_each_vector(0, call.width, [&](int column, auto count) FF_LAMBDA {
      const Floats value = activate(gate.read(column, count)).value;
      out.write(column, count, call.up ? value * up.read(column, count) : value);
    });
  }
}

template <class Element, class Activate>
void backward_rows(const Gating call, Share share, Activate activate) {
  for (int64_t r = share.begin; r < share.end; ++r) {
    const Row<Element, true> gate(call.gate, r), up(call.up, r), d_out(call.d_out, r);
    const Row<Element, true> d_gate(call.d_gate, r), d_up(call.d_up, r);
    for_each_vector(0, call.width, [&](int column, auto count) FF_LAMBDA {
      const auto [value, slope] = activate(gate.read(column, count));
      Floats incoming = d_out.read(column, count);
      if (call.up) {
        d_up.write(column, count, incoming * value);
        incoming *= up.read(column, count);
      }
      d_gate.write(column, count, incoming * slope);
    });
  }
}

Gating read_inputs(Arguments& args) {
  Gating call{};
  const Tensor gate = args.tensor("gate");
  call.gate = rows_of(gate);
  call.up = rows_of(args.optional("up"));
  call.rows = count_rows(gate);
  call.width = size_at(gate, 1);
  call.activation = Activation(args.integer("activation"));
  return call;
}

void run(const Gating& call, Launch launch) {
  with_element(call.gate.dtype, [&]<class Element>(Element) {
    with_activation(call.activation, [&]<class Activate>(Activate activate) {
      const auto rows =
          call.out ? forward_rows<Element, Activate> : backward_rows<Element, Activate>;
      share_rows(call.rows, call.width, launch, [&](Share share) { rows(call, share, activate); });
    });
  });
}

void bind_activation_forward(Arguments& args) {
  Gating call = read_inputs(args);
  call.out = rows_of(args.tensor("out"));
  run(call, args.launch());
}

void bind_activation_backward(Arguments& args) {
  Gating call = read_inputs(args);
  call.d_out = rows_of(args.tensor("d_out"));
  call.d_gate = rows_of(args.tensor("d_gate"));
  call.d_up = rows_of(args.optional("d_up"));
  run(call, args.launch());
}

}  // namespace
}  // namespace ff

FF_EXPORT(activation_forward)
FF_EXPORT(activation_backward)
