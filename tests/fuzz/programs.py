"""Random small models. To cover a new op, add a step to STEPS."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

WIDTH = 32


def heads(x):
    return x.reshape(*x.shape[:2], 2, WIDTH // 2).transpose(1, 2)


def attend(m, a, b, n):
    q, k, v = heads(m.linears[n](a)), heads(m.linears[n - 1](b)), heads(m.tied(b))
    options = [{}, {"is_causal": True}, {"is_causal": a.shape[1] > 1}][n]
    return F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2).flatten(2)


def rope(m, a, b, n):
    x, angles = heads(m.linears[n](a)), b[:, None, :, : WIDTH // 2]
    turned = torch.cat([-x[..., WIDTH // 4 :], x[..., : WIDTH // 4]], -1)
    return (x * angles.cos() + turned * angles.sin()).transpose(1, 2).flatten(2)


def spell_out_attention(m, a, b, n):
    q, k, v = heads(m.linears[n](a)), heads(m.tied(b)), heads(b)
    scores = q @ k.transpose(2, 3) / 4
    if n:
        scores = scores + b[:, None, None, :, 0] if n == 1 else scores.add_(a[:, None, None, :, 0])
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


def convolve(m, a, b, n):
    y = m.batch_norm(m.wide[n](a.transpose(1, 2)))
    return (y + b.transpose(1, 2)).relu().transpose(1, 2)


def depthwise(m, a, b, n):
    y = m.depthwise(F.pad(a.transpose(1, 2), (n, 2 - n)))
    return (F.hardswish(m.batch_norm(y)) if n else y * b.transpose(1, 2).sigmoid()).transpose(1, 2)


def packed_gate(m, a, b, n):
    gate, up = m.linears[n](a).chunk(2, -1)
    return torch.cat([F.silu(gate) * up, gate if n == 2 else b[..., : WIDTH // 2]], -1)


def write_through_a_view(m, a, b, n):
    [a[..., :8], a.transpose(0, 1)[0], a.unflatten(2, (4, 8))[:, -1:, 1]][n].mul_(-0.5)
    return a


def assign(m, a, b, n):
    a[..., 8 * n : 8 * n + 8] = b[..., :8] * 0.5
    return b


def keep_in_a_buffer(m, a, b, n):
    before = m.memory
    if n:
        m.memory = 0.5 * m.memory + a.mean((0, 1)).detach()
    else:
        m.memory.mul_(0.5).add_(a.mean((0, 1)).detach())
    return b + (before if n == 2 else m.memory)


def keep_in_an_attribute(m, a, b, n):
    m.trace = m.trace * 0.5 + a.amax((0, 1)).detach() / 4
    return b + m.trace


def branch(m, a, b, n):
    condition = [a.shape[1] > 1, a.shape[0] == 1, a.shape[0] < a.shape[1]][n]
    return a.cumsum(1) / 2 if condition else b


def in_half(m, a, b, n):
    return m.narrow(a.to(torch.bfloat16)).to(a.dtype) if n else (a.double() + b).to(a.dtype)


def rms_norm(m, a, b, n):
    return m.gain * (a * torch.rsqrt(a.pow(2).mean(-1, keepdim=True) + 1e-3))


# Each takes the model, two earlier values of shape (batch, length, WIDTH), and 0, 1 or 2.
STEPS = {
    "linear": lambda m, a, b, n: m.linears[n](a),
    "tied": lambda m, a, b, n: m.tied(a),
    "matmul": lambda m, a, b, n: [a @ m.matrix, a @ m.matrix.T, a @ m.linears[0].weight][n],
    "residual": lambda m, a, b, n: m.linears[n](a) + b,
    "gate": lambda m, a, b, n: F.silu(m.linears[n](a)) * m.linears[n - 1](a) + b,
    "activation": lambda m, a, b, n: [F.gelu, F.relu, lambda x: x * x.sigmoid()][n](a),
    "norm": lambda m, a, b, n: m.norm(a),
    "rms_norm": rms_norm,
    "attention": attend,
    "spelled-out attention": spell_out_attention,
    "rope": rope,
    "conv": lambda m, a, b, n: m.conv(a.transpose(1, 2)).transpose(1, 2),
    "wide conv": convolve,
    "depthwise": depthwise,
    "packed gate": packed_gate,
    "other activation": lambda m, a, b, n: [F.hardswish, F.leaky_relu, F.relu6][n](a),
    "recurrent": lambda m, a, b, n: m.rnn(a)[0] + b,
    "view": lambda m, a, b, n: [a.view(a.shape), a[:, :], a.transpose(0, 1).transpose(1, 0)][n],
    "copy": lambda m, a, b, n: [a.clone(), a + 0, a.transpose(0, 1).contiguous().transpose(0, 1)][
        n
    ],
    "reshape": lambda m, a, b, n: m.linears[n](a.reshape(-1, WIDTH)).view(a.shape),
    "in place": lambda m, a, b, n: a.add_(b * 0.5) if n else a.tanh_(),
    "write through a view": write_through_a_view,
    "assign": assign,
    "buffer": keep_in_a_buffer,
    "attribute": keep_in_an_attribute,
    "constant": lambda m, a, b, n: a + torch.arange(WIDTH).sin().to(a.dtype),
    "branch": branch,
    "dtype": in_half,
}


@dataclass
class Program:
    seed: int
    steps: list
    outputs: list
    dtype: torch.dtype


class Model(nn.Module):
    def __init__(self, program):
        super().__init__()
        torch.manual_seed(program.seed)
        self.program = program
        self.linears = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=n != 1) for n in range(3))
        self.tied, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH, eps=1e-3)
        self.tied.weight = self.linears[0].weight
        self.conv, self.rnn = nn.Conv1d(WIDTH, WIDTH, 1), nn.GRU(WIDTH, WIDTH, batch_first=True)
        narrow = nn.Sequential(
            nn.Conv1d(WIDTH, 8, 1), nn.Conv1d(8, WIDTH, 3, padding=2, dilation=2)
        )
        self.wide = nn.ModuleList(
            [
                nn.Conv1d(WIDTH, WIDTH, 3, padding=1),
                nn.ConvTranspose1d(WIDTH, WIDTH, 3, padding=1, groups=2),
                narrow,
            ]
        )
        self.depthwise = nn.Conv1d(WIDTH, WIDTH, 3, groups=WIDTH)
        self.batch_norm = nn.BatchNorm1d(WIDTH)
        self.batch_norm.running_mean.normal_(0, 0.1)
        self.matrix = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5)
        self.gain = nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.register_buffer("memory", torch.zeros(WIDTH))
        self.to(program.dtype)
        self.narrow = nn.Linear(WIDTH, WIDTH).bfloat16()
        self.trace = torch.zeros(WIDTH, dtype=program.dtype)
        self.eval()

    def forward(self, x, other, *, shift=None):
        values = [x, other + shift]
        for name, first, second, n in self.program.steps:
            # Counted from the end, so that most values are read by the next few steps.
            a, b = (values[-1 - index % len(values)] for index in (first, second))
            values.append(STEPS[name](self, a, b, n))
        return {f"y{i}": values[-1 - x % len(values)] for i, x in enumerate(self.program.outputs)}


def inputs(shape, dtype):
    x, other = (torch.randn(*shape, WIDTH, dtype=dtype) for _ in range(2))
    return {"shift": torch.randn(WIDTH, dtype=dtype), "other": other, "x": x}


earlier = st.sampled_from([0, 0, 0, 1, 1, 2, 3, 5])
steps = st.tuples(st.sampled_from(list(STEPS)), earlier, earlier, st.integers(0, 2))
programs = st.builds(
    Program,
    st.integers(0, 2**16),
    st.lists(steps, min_size=2, max_size=9),
    st.lists(earlier, max_size=2).map(lambda more: [0, *more]),
    st.sampled_from([torch.float32] * 5 + [torch.float64]),
)
shapes = st.tuples(st.integers(1, 3), st.integers(1, 5))
