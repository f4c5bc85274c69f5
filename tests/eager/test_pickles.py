import pickle

import pytest
import torch
from tiny_models import tiny
from torch import nn

import graph_quant as gq
from graph_quant.hf import QuantizationConfig
from helpers import assert_same_bits, our_names_in, run_python


class EveryKind(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.rnn = nn.Embedding(9, 32), nn.LSTM(32, 32)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, batch_first=True), 1)
        self.convolution = nn.Conv1d(32, 32, 3)

    def forward(self, ids):
        return self.convolution(self.encoder(self.rnn(self.table(ids))[0]).mT)


@pytest.mark.parametrize("options", [{"qconfig_spec": gq.Config()}, {"dtype": torch.float16}])
def test_a_pickle_names_only_the_restore_function(options):
    q, ids = gq.compile(gq.quantize_dynamic(EveryKind(), **options)), torch.randint(9, (2, 5))
    data = pickle.dumps(q, protocol=2)
    again = pickle.dumps(loaded := pickle.loads(data), protocol=2)
    assert our_names_in(data) == our_names_in(again) == {"graph_quant _restore"}
    assert_same_bits(loaded(ids), q(ids))


@pytest.mark.slow
def test_so_does_a_transformers_models_in_a_fresh_process(tmp_path):
    model = tiny("llama")[0]
    model.save_pretrained(tmp_path / "float")
    q = type(model).from_pretrained(tmp_path / "float", quantization_config=QuantizationConfig())
    data = pickle.dumps(gq.compile(q), protocol=2)
    assert our_names_in(data) == {"graph_quant _restore"}
    (tmp_path / "q.pickle").write_bytes(data)
    script = """
import pickle, torch
q = pickle.load(open("q.pickle", "rb"))
q.save_pretrained("saved")
print(q.generate(torch.tensor([[3, 4]]), min_length=6, max_length=6).tolist())
"""
    expected = q.generate(torch.tensor([[3, 4]]), min_length=6, max_length=6).tolist()
    assert run_python(script, cwd=tmp_path).stdout.strip() == str(expected)
