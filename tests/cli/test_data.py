import codecs
import json

import numpy as np
import pytest
import safetensors.torch
import soundfile
import torch
from PIL import Image

import graph_quant as gq
from graph_quant.capture.call import Arguments
from graph_quant.cli.data import Data
from graph_quant.cli.data.tables import Columns
from helpers import assert_same_bits, mlp


def read_samples(path):
    return [one for (one,), _ in Data(path).samples]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", " \n\n \n"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_text_however_it_was_saved(tmp_path, encoding, ending):
    samples = ["the café", "naïve 日本語 text"]
    (tmp_path / "data").write_bytes((ending.join(samples) + ending).encode(encoding))
    assert read_samples(tmp_path / "data") == samples


@pytest.mark.parametrize(
    ("data", "cause"),
    [(codecs.BOM_UTF8 + b"\n", "no text"), (bytes(8), "not a text")],
)
def test_text_that_cannot_be_read(tmp_path, data, cause):
    (tmp_path / "data").write_bytes(data)
    with pytest.raises(gq.GraphQuantError, match=cause):
        read_samples(tmp_path / "data")


@pytest.mark.parametrize(
    ("text", "cause"),
    [("one film\nthe\0other film\n", "line 2: a NUL"), ("ok\n" + "long " * 30_000, "line 2: over")],
)
def test_a_stray_nul_or_a_huge_line_is_named(tmp_path, text, cause):
    for ending in ("", "\n"):
        (tmp_path / "data").write_text(text + ending)
        with pytest.raises(gq.GraphQuantError, match=cause):
            read_samples(tmp_path / "data")


@pytest.fixture
def read(tmp_path):
    def read_file(name, content, *columns, encoding="utf-8", count=None):
        (tmp_path / name).write_bytes(content.encode(encoding))
        return [x.texts for x in Data(tmp_path / name, Columns(*columns), count).samples]

    return read_file


PAIRS = [('good, "very"; yes', "café"), ("bad", "b")]
TABLES = {
    "plain.csv": 'id,text,text_pair\n1,"good, ""very""; yes",café\n2,bad,b\n',
    "semicolons.CSV": '\ufeffsep=;\r\nText; Text Pair\r\n"good, ""very""; yes"; café\r\n;\r\nbad;b',
    "title.csv": 'Text,,\nMade on 1.2.26\n\n,text_pair,text\n,café,"good, ""very""; yes"\n,b,bad,,',
    "bare.tsv": 'text\ttext_pair\ngood, "very"; yes\tcafé\n\tnothing\nbad\tb\n',
    "sheet.txt": 'text\ttext_pair\n"good, ""very""; yes"\tcafé\ntext\ttext_pair\nbad\tb\n',
    "lines.JSONL": "\n\n".join(json.dumps({"text": a, "text_pair": b}) for a, b in PAIRS),
    "array.json": json.dumps([{"text": a, "n": 1, "text_pair": b} for a, b in PAIRS], indent=1),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_however_it_was_saved(read, name):
    assert read(name, TABLES[name]) == PAIRS


def test_other_columns(read):
    assert read("a.csv", "q,a\nx,y\n", "A", "q") == [("y", "x")]
    assert read("a.csv", "Title\n1;x, z;y\n2;v;w\n", "2", "3") == [("x, z", "y"), ("v", "w")]
    assert read("a.csv", 'text\none, two\n"a\nb"\n') == [("one, two",), ("a\nb",)]
    assert read("a.tsv", 'text\tn\n"a\t1\nb"\t2\n') == [('"a',), ('b"',)]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "sentence,label\nx,1\n", "among 'sentence', 'label'; give --text-column"),
        ("a.csv", "text,label\nx,1\nx, y,1\n", "line 3: 3 cells"),
        ("a.csv", 'text,label\nx,1\n"x,1\ny,2\n', "line 3: a quote"),
        ("a.csv", "text,Text\nx,y\n", "two columns"),
        ("a.csv", "text,label\n", "no text"),
        ("a.csv", "", "no text"),
        ("a.jsonl", '{"text": "x"}\n{"text": \n', "line 2: this is not JSON"),
        ("a.jsonl", '{"text": "x"}\n{"body": "y"}\n', "line 2: there is no column"),
        ("a.xlsx", "PK", "save it as CSV"),
    ],
)
def test_a_table_that_cannot_be_read(read, name, content, cause):
    with pytest.raises(gq.GraphQuantError, match=cause):
        read(name, content)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("name", "header", "row", "sample"),
    [
        ("a.txt", "", "{} 日本😀\n", "{} 日本😀"),
        ("a.jsonl", "", '{{"text": "{} é"}}\r\n', "{} é"),
        ("a.csv", "n,text\n", '1,"{} a\nb,c\nd"\n', "{} a\nb,c\nd"),
        ("a.tsv", "n\ttext\n", '1\t{} "a\n', '{} "a'),
    ],
)
def test_a_large_file_is_sampled_evenly(read, encoding, name, header, row, sample):
    content = header + "".join(map(row.format, range(20_000)))
    found = [one for (one,) in read(name, content, encoding=encoding)]
    numbers = [int(one.split()[0]) for one in found]
    assert found == [*map(sample.format, numbers)]
    assert all(abs(number - index * 20_000 / 64) < 20 for index, number in enumerate(numbers))
    assert len(found) == 64


def test_a_table_of_over_16_mb_whose_rows_omit_an_empty_last_cell(read):
    rows = (f"{n},{'word ' * 100}{n}" + ",seen" * (n % 500 == 0) for n in range(35_000))
    found = read("a.csv", "id,text,note\n" + "\n".join(rows))
    assert len(set(found)) == 64
    assert all(text.startswith("word") and text[-1].isdecimal() for (text,) in found)


def test_a_later_cell_that_spells_the_columns_name_is_no_header(read):
    table = ",text,kind\n0,one film,image\n1,another,text\n2,a third,image\n"
    assert read("a.csv", table) == [("one film",), ("another",), ("a third",)]


@pytest.mark.parametrize(
    "samples",
    [["café"], ["the film", "naïve “quotes” \u2013 5 €"], ["Größe", "año", "crème brûlée", "æøå"]],
)
@pytest.mark.parametrize("ascii_rows", [0, 150_000])
def test_cp1252_reads_as_utf_8_does(read, samples, ascii_rows):
    rows = ["plain row"] * ascii_rows + samples
    table = "Export\r\n\r\nid;text\r\n" + "".join(f"1;{row}\r\n" for row in rows)
    found = read("a.csv", table, encoding="cp1252", count=10**6)
    assert found == [(row,) for row in rows]


def test_a_file_of_two_encodings_is_refused(tmp_path):
    (tmp_path / "data").write_bytes("café\n".encode() * 300_000 + "café\n".encode("cp1252"))
    with pytest.raises(gq.GraphQuantError, match="save it as UTF-8"):
        read_samples(tmp_path / "data")


@pytest.mark.parametrize(("dtype", "white"), [("f4", 1), ("f4", 255), ("i4", 255), ("i4", 65535)])
def test_a_32_bit_tiff(tmp_path, dtype, white):
    grey = np.arange(256, dtype="u1").reshape(16, 16)
    Image.fromarray((grey / 255 * white + 0.01 * (dtype == "i4")).astype(dtype)).save(
        tmp_path / "a.tiff"
    )
    (image,) = Data(tmp_path).images()
    assert np.array_equal(np.asarray(image)[..., 0], grey)


def test_images_however_they_were_saved(tmp_path):
    grey = np.random.randint(255, size=(6, 9), dtype="u1")
    grey[0, 0] = 255
    clean, hidden = Image.fromarray(grey).convert("RGB"), Image.fromarray(grey).convert("RGBA")
    hidden.putpixel((0, 0), (0, 0, 0, 0))
    exif = Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "below").mkdir()
    clean.save(tmp_path / "below" / "clean.BMP")
    clean.convert("L").save(tmp_path / "grey.png")
    clean.convert("CMYK").save(tmp_path / "print.tiff")
    clean.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    hidden.save(tmp_path / "transparent.png")
    Image.fromarray(grey.astype("u2") * 257).save(tmp_path / "deep.png")
    for name in ("Thumbs.db", "._grey.png", "broken.jpg"):
        (tmp_path / name).write_text("no image")
    data = Data(tmp_path)
    assert [np.array_equal(image, clean) for image in data.images()] == [True] * 6
    assert "2 other file(s)" in data.notes[0]
    assert "broken.jpg" in data.notes[1]
    with pytest.raises(gq.GraphQuantError, match="holds no audio"):
        data.audio(16000)


def test_audio_however_it_was_saved(tmp_path):
    def tone(rate):
        return np.sin(np.arange(rate) / rate * 2000) * np.hanning(rate) / 2

    soundfile.write(tmp_path / "a.WAV", tone(16000), 16000)
    soundfile.write(tmp_path / "b.flac", np.stack([2 * tone(44100), 0 * tone(44100)], 1), 44100)
    soundfile.write(tmp_path / "c.wav", tone(8000), 8000, "PCM_24")
    soundfile.write(tmp_path / "empty.wav", [], 8000)
    data = Data(tmp_path)
    np.testing.assert_allclose(data.audio(16000), [tone(16000)] * 3, atol=2e-3)
    assert "shorter than" in data.notes[0]


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("x.pt", torch.save),
        ("x.PT", lambda x, path: torch.save([*x.split(2)], path)),
        ("x.pth", lambda x, path: torch.save({"input": x, "labels": x[:, 0]}, path)),
        ("x.npy", lambda x, path: np.save(path, x.double().numpy())),
        ("x.npz", lambda x, path: np.savez(path, x.numpy())),
        ("x.safetensors", lambda x, path: safetensors.torch.save_file({"rows": x}, path)),
    ],
)
def test_saved_tensors(tmp_path, name, save):
    save(x := torch.randn(6, 32), tmp_path / name)
    calls = Data(tmp_path / name).calls(mlp(), Arguments((torch.zeros(2, 32),), {}))
    assert_same_bits([call.args for call in calls], x.split(2))


@pytest.mark.parametrize(
    ("content", "cause"),
    [(mlp(), "as tensors"), ([], "no tensor"), (torch.ones(2, 32).long(), "model takes torch.fl")],
)
def test_tensors_that_cannot_be_used(tmp_path, content, cause):
    torch.save(content, tmp_path / "x.pt")
    with pytest.raises(gq.GraphQuantError, match=cause):
        Data(tmp_path / "x.pt").calls(mlp(), Arguments((torch.zeros(2, 32),), {}))


@pytest.mark.parametrize("place", range(5))
def test_one_line_with_a_tab_makes_no_table(read, place):
    lines = ["a good film", "the film was bad", "a café", "good"]
    lines.insert(place, "font\ttext")
    assert read("lines.txt", "\n".join(lines)) == [(line,) for line in lines]
