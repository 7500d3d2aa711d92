"""Images of text lines and .npy features, through the trainer and the searches that speech has."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont, ImageOps
from tiny import QUICK, TINY, read_rows, write_rows

import asrkit
from asrkit.cli.main import main
from asrkit.data.corpus import Utterance
from asrkit.data.importers import load_corpus
from asrkit.data.media import Form, probe
from asrkit.errors import UserError
from asrkit.models.vectors import TextLine

WORDS = ["Hop,", "yak!", "big", "IQ"]
LINE = Form("image", 100, (32,))
SETTINGS = [*TINY, "augment.time_masks=0", "augment.speeds=[0.9,1,1.1]", "search.lm=null"]


def picture(text, size=24, margin=6):
    font = ImageFont.load_default(size)
    right, bottom = ImageDraw.Draw(Image.new("L", (1, 1))).textbbox((0, 0), text, font)[2:]
    image = Image.new("L", (right + 2 * margin, bottom + 2 * margin), 255)
    ImageDraw.Draw(image).text((margin, margin), text, 0, font)
    return image


def read(path, form=LINE):
    return form.read(Utterance("", str(path), ""))


def texts(count, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS, rng.integers(1, 5))) for _ in range(count)]


def strokes(text, rng, frames=12):
    """A word is one feature that stands out for a while. They differ in scale, and one is constant."""
    marks = [
        np.outer(np.arange(frames) < frames * 0.6, np.eye(5)[WORDS.index(word)]) for word in text.split()
    ]
    noisy = np.concatenate(marks) + rng.normal(0, 0.05, (len(marks) * frames, 5))
    return noisy * [1, 1000, 0.001, 5, 0] + 7


def write_features(folder, count, frames=12):
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number, text in enumerate(texts(count)):
        np.save(folder / f"{number}.npy", strokes(text, rng, frames))
        (folder / f"{number}.txt").write_text(text)
    return folder


def train(corpus, *more):
    main(["train", *SETTINGS, f"data.train={corpus}", f"run_dir={corpus}-run", *more])
    return f"{corpus}-run"


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lines")
    for number, text in enumerate(texts(80)):
        picture(text, 20 + number % 9).save(folder / f"{number}.bin.png")
        (folder / f"{number}.gt.txt").write_text(text)
    return train(folder, "trainer.max_epochs=12")


@pytest.fixture(scope="module")
def follower(tmp_path_factory):
    corpus = write_features(tmp_path_factory.mktemp("features") / "pen", 80)
    return train(corpus, "trainer.max_epochs=25", "data.batch_seconds=3")


@pytest.mark.parametrize("search", ["greedy", "beam", "rescore", "joint"])
def test_every_search_reads_new_lines_with_their_case_and_punctuation(reader, search):
    wanted, recognizer = texts(8, seed=1), asrkit.load(reader)
    found = recognizer.transcribe([picture(text, 33) for text in wanted], search=search)
    assert [each.text for each in found] == wanted
    assert [word.word for word in found[0].words] == wanted[0].split()


def test_files_arrays_and_pictures_agree_whatever_the_batch(reader, tmp_path, cli):
    images, recognizer = [picture(text) for text in texts(4, seed=2)], asrkit.load(reader)
    for number, image in enumerate(images):
        image.save(tmp_path / f"{number}.PNG")
    together = recognizer.transcribe(images)
    for image, result in zip(images, together, strict=True):
        for form in (np.array(image), np.array(image.convert("RGB")) / 255):
            assert recognizer.transcribe(form).score == pytest.approx(result.score, abs=1e-3)
    assert cli("transcribe", reader, tmp_path)[1].splitlines() == [each.text for each in together]
    assert recognizer.transcribe(Image.new("L", (200, 30), 255)).text == ""


def on_glass(image, colour):
    return Image.merge("LA", [Image.new("L", image.size, colour), ImageOps.invert(image)]).convert("RGBA")


def turned(image):
    rotated = image.transpose(Image.Transpose.ROTATE_90)
    rotated.getexif()[0x0112] = 6
    return rotated


def specked(image):
    page = ImageOps.expand(image, 40, 255)
    for corner in [(50, 3), (120, 12), (70, page.height - 9)]:
        page.paste(0, (*corner, corner[0] + 3, corner[1] + 3))
    return page


SAVED = {
    "colour.png": lambda image: ImageOps.colorize(image, "navy", "wheat"),
    "dark mode.png": ImageOps.invert,
    "faint.tif": lambda image: Image.fromarray(180 + np.array(image, np.float32) / 5),
    "palette.gif": lambda image: image.convert("P"),
    "deep.tif": lambda image: Image.fromarray(np.array(image).astype(np.uint16) * 257),
    "black on glass.png": lambda image: on_glass(image, 0),
    "white on glass.png": lambda image: on_glass(image, 255),
    "margins.png": lambda image: ImageOps.expand(image, 200, 255),
    "photo.jpg": turned,
    "specks.png": specked,
    "shadow.tif": lambda image: Image.fromarray(
        np.float32(image) + np.linspace(0, -15, image.width, dtype="f4")
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_line_is_the_same_however_it_was_saved(tmp_path, name):
    image = picture("big yak! Hop,", 40)
    image.save(tmp_path / "plain.png")
    saved = SAVED[name](image)
    saved.save(tmp_path / name, exif=saved.getexif(), quality=100)
    plain, other = read(tmp_path / "plain.png"), read(tmp_path / name)
    assert plain.shape == other.shape == (round(probe(tmp_path / name).duration * 100), 32)
    assert np.abs(plain - other).mean() < 0.01 < plain.mean() < 0.5
    with Image.open(tmp_path / name) as opened:
        np.testing.assert_array_equal(next(LINE.convert(opened, None)), other)


def steps(image):
    return next(LINE.convert(image, None))


@pytest.mark.parametrize("degrees", [-2.5, 1])
def test_a_tilted_line_is_levelled_and_a_tilted_page_is_refused(degrees):
    def tilted(text):
        return picture(text, 30).rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor=255)

    text = "The quick brown fox jumps over the lazy dog, and then over another one"
    assert len(steps(tilted(text))) == pytest.approx(len(steps(picture(text, 30))), rel=0.1)
    with pytest.raises(UserError, match="6 lines"):
        steps(tilted("\n".join([text] * 6)))


def test_letters_keep_their_size_without_tall_neighbours_and_no_line_is_lost():
    assert len(steps(picture("no more sun"))) < 1.4 * len(steps(picture("ho mope sun")))
    with pytest.raises(UserError, match="2 lines"):
        steps(picture("a paragraph's long first line, and its short\nend."))


@pytest.mark.parametrize("noise", [0.5, 8])
def test_a_blank_scan_has_no_ink_and_faint_writing_has(noise):
    rng, written = np.random.default_rng(0), np.array(picture("big yak! Hop, " * 3)) / 255
    paper = np.linspace(240, 215, written.shape[1]) + rng.normal(0, noise, written.shape)
    assert not steps(paper).any() and steps(paper - 90 * (1 - written)).mean() > 0.1


@settings(max_examples=300)
@given(st.sampled_from([1, 2, 9, 40]), st.sampled_from([1, 3, 130, 700]), st.floats(0, 1), st.integers(0, 99))
def test_any_pattern_of_dots_is_read_or_refused(height, width, density, seed):
    rng = np.random.default_rng(seed)
    pixels = (rng.random((height, width)) < density**3) * rng.normal(0, 100, (height, 1)) + rng.choice(
        [0, 200]
    )
    try:
        ink = steps(pixels)
    except UserError as error:
        assert "lines of text" in str(error)
    else:
        assert ink.shape[1] == 32 and ink.min() >= 0 and ink.max() <= 1.001


def test_bad_files_are_named_with_their_cause(tmp_path):
    picture("one line of some text\nand another one below it").save(tmp_path / "page.png")
    picture("long " * 400).save(tmp_path / "wide.png")
    picture("one").save(tmp_path / "pages.tif", save_all=True, append_images=[picture("two")])
    Image.new("1", (6000, 6000)).save(tmp_path / "huge.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "page.png").read_bytes()[:300])
    (tmp_path / "script.png").write_bytes(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")
    np.save(tmp_path / "pickle.npy", np.array([{}], object), allow_pickle=True)
    np.save(tmp_path / "words.npy", np.array(["a"]))
    np.save(tmp_path / "nan.npy", np.array([[0, 0, 0], [1, np.nan, 1]]))
    np.save(tmp_path / "turned.npy", np.zeros((3, 50)))
    np.save(tmp_path / "endless.npy", np.zeros((20_001, 3), np.int8))
    causes = {
        "page.png": "2 lines of text",
        "pages.tif": "several pictures",
        "scan.pdf": "named .png",
        "wide.png": "limit is 20,000",
        "huge.png": "too many",
        "cut.png": "damaged",
        "script.png": "not an image",
        "absent.png": "No such file",
        "pickle.npy": "not a NumPy array of numbers",
        "words.npy": "features are numbers",
        "nan.npy": "frame 1",
        "turned.npy": "first axis must be time",
        "endless.npy": "limit is 20,000",
    }
    for name, cause in causes.items():
        with pytest.raises(UserError, match=f"{name}: .*{cause}"):
            read(tmp_path / name, Form("features", 100, (3,)) if name.endswith("npy") else LINE)


def test_a_model_refuses_another_medium_rather_than_scoring_it(reader, beeps, cli, tmp_path):
    code, out, err = cli("evaluate", reader, beeps[1])
    assert (code, out) == (2, "") and "takes an image, not audio" in err
    assert "does not take audio" in cli("stream", reader, "-")[2]
    lines = reader.removesuffix("-run")
    assert "is not audio" in cli("train", "model=whisper", f"data.train={lines}", f"run_dir={tmp_path}")[2]


def test_warping_is_for_training_alone_and_keeps_the_ink():
    line, frontend = torch.from_numpy(LINE.convert(picture("big yak!"), None).__next__())[None], TextLine()
    plain = frontend.eval()(line, None)[0]
    assert torch.equal(plain, TextLine(warp=0)(line, None)[0])
    torch.manual_seed(0)
    warped = frontend.train()(line.expand(8, -1, -1), None)[0]
    assert (warped - plain).abs().mean((1, 2)).min() > 0.01
    assert ((warped.sum((1, 2)) / plain.sum() - 1).abs() < 0.4).all()


def test_tables_and_parquet_name_images_and_audio_folders_ignore_them(tmp_path, beeps, cli):
    picture("big").save(tmp_path / "a.png")
    (tmp_path / "list.csv").write_text("image,label\na.png,Big!\n")
    picture("big").save(embedded := io.BytesIO(), "PNG")
    rows = [{"image": {"bytes": embedded.getvalue(), "path": None}, "text": "Big!"}]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "list.parquet")
    for name in ("list.csv", "list.parquet"):
        np.testing.assert_array_equal(LINE.read(load_corpus(tmp_path / name)[0]), read(tmp_path / "a.png"))
    code, out, _ = cli("prepare", tmp_path / "list.csv", "--decode")
    assert code == 0 and "images" in out and "case kept" in out and "unreadable: none" in out

    (tmp_path / "a.txt").write_text("a cover picture")
    (tmp_path / "b.wav").write_bytes((beeps[0].parent / "u0-0.wav").read_bytes())
    (tmp_path / "b.txt").write_text("do")
    assert [each.id for each in load_corpus(tmp_path)] == ["b"]


def test_features_are_learned_whatever_their_scales(follower, tmp_path, cli):
    rng, wanted, recognizer = np.random.default_rng(1), texts(8, seed=1), asrkit.load(follower)
    arrays = [strokes(text, rng) for text in wanted]
    for search in ("greedy", "joint"):
        assert [each.text for each in recognizer.transcribe(arrays, search=search)] == wanted
    # Further axes are flattened, and a video's own duration is not believed.
    np.save(tmp_path / "a.npy", arrays[0][..., None].astype(">f8"))
    listed = write_rows(tmp_path / "a.jsonl", [{"features": "a.npy", "text": wanted[0], "duration": 99}])
    assert load_corpus(listed)[0].duration == len(arrays[0]) / 100
    assert json.loads(cli("evaluate", follower, listed, "--json", "-o", tmp_path / "out")[1])["wer"] == 0
    assert read_rows(tmp_path / "out/hypotheses.jsonl")[0]["words"][-1]["end"] <= len(arrays[0]) / 100


def test_odd_feature_files_are_named_before_training(tmp_path, cli):
    corpus = write_features(tmp_path / "pen", 12)
    picture("a plot").save(corpus / "plot.png")
    np.save(corpus / "0.npy", np.load(corpus / "0.npy")[None])
    np.save(corpus / "1.npy", np.zeros((30, 4)))
    assert "suspect (kept): 1\n" in (report := cli("prepare", corpus)[1]) and "1: it has 4 features" in report
    for number in range(12):
        np.save(corpus / f"{number}.npy", np.zeros((5, 30 + number)))
    assert "first axis must be time" in cli("train", f"data.train={corpus}", f"run_dir={tmp_path / 'run'}")[2]


def test_frames_are_repeated_where_there_are_too_few_for_the_labels(tmp_path):
    corpus = write_features(tmp_path / "video", 30, frames=6)
    model = asrkit.load(train(corpus, *QUICK, "tokenizer.kind=char")).model
    assert (model.encoder.stride, model.frontend.repeat, model.frame_seconds) == (2, 2, 0.01)


def test_a_model_of_images_fine_tunes_and_exports(reader, tmp_path, cli):
    lines, run = reader.removesuffix("-run"), tmp_path / "run"
    code, _, err = cli("train", *QUICK, f"init={reader}", f"data.train={lines}", f"run_dir={run}")
    assert code == 0 and "starting afresh: nothing" in err
    onnxruntime = pytest.importorskip("onnxruntime")
    assert cli("export", reader, "-o", tmp_path / "onnx")[0] == 0
    line = next(LINE.convert(picture("big IQ"), None))[None]
    session = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    best = session.run(None, {"audio": line, "lengths": np.array([line.shape[1]])})[0][0].argmax(1)
    tokens = json.loads((tmp_path / "onnx/config.json").read_text())["tokens"]
    assert "".join(tokens[i] for i in best[np.diff(best, prepend=-1) != 0]).split() == ["big", "IQ"]
