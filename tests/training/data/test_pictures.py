"""Folders of pictures, as cameras and systems leave them."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import tracefold
from support import parse
from tracefold import TracefoldError
from tracefold.training.data.preprocessing import Preprocessor

GREYS = np.random.default_rng(0).integers(0, 256, (2, 4, 6), np.uint8)


def linear(shape="N,3,4,6"):
    return parse(f"(float[{shape}] x) => (float[N,2] y) {{ f = Flatten(x) y = MatMul(f, w) }}", w=(72, 2))


def folder(save=lambda image, path: image.convert("RGB").save(path.with_suffix(".png")), name="photos"):
    for label, pixels in zip(("cat", "dog"), GREYS, strict=True):
        Path(name, label).mkdir(parents=True)
        save(Image.fromarray(pixels), Path(name, label, "1"))
    return name


def loss_on(values, model):
    return pytest.approx(tracefold.evaluate(model, {"x": values, "target": [0, 1]})["loss"], 1e-5)


def rotated(image, path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path.with_suffix(".png"), exif=exif)


def beside_litter(image, path):
    image.save(path.with_suffix(".bmp"))
    for place in (path.parent, path.parent.parent):
        for name in (".DS_Store", "Thumbs.db", "._1.png"):
            (place / name).write_bytes(b"\0")


@pytest.mark.parametrize(
    "save",
    [
        lambda image, path: image.save(path.with_suffix(".PNG")),
        lambda image, path: image.save(path.with_suffix(".JPG"), "png"),
        lambda image, path: image.convert("RGBA").save(path.with_suffix(".webp"), lossless=True),
        lambda image, path: image.convert("P").save(path.with_suffix(".gif")),
        lambda image, path: Image.fromarray(np.asarray(image, np.uint16) * 257).save(path.with_suffix(".tif")),
        rotated,
        beside_litter,
    ],
)
def test_a_picture_gives_the_same_pixels_however_it_is_saved(save):
    figures = tracefold.evaluate(linear(), folder(save))
    assert figures["loss"] == loss_on(GREYS[:, None].repeat(3, 1) / 255, linear())
    assert (figures["examples"], figures["classes"], len(figures["notes"])) == (2, ["cat", "dog"], 1)


def test_channels_last():
    model = linear("N,4,6,3")
    assert tracefold.evaluate(model, folder())["loss"] == loss_on(GREYS[..., None].repeat(3, 3) / 255, model)


def test_the_tuned_model_remembers_its_preprocessor():
    mean, deviation = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
    Path("p.json").write_text(json.dumps({"do_normalize": True, "image_mean": mean, "image_std": deviation}))
    tuned = tracefold.train(linear(), folder(), preprocessor="p.json", epochs=1, lr=0).model
    values = np.moveaxis((GREYS[..., None] / 255 - mean) / deviation, 3, 1)
    assert tracefold.evaluate(tuned, "photos")["loss"] == loss_on(values, tuned)


@pytest.mark.parametrize(
    ("config", "scaled", "box"),
    [
        ({"size": 8}, (8, 8), (0, 0, 8, 8)),
        ({"size": {"height": 4, "width": 6}}, (6, 4), (0, 0, 6, 4)),
        ({"size": {"shortest_edge": 10}, "crop_size": 8}, (15, 10), (3, 1, 11, 9)),
        ({"size": 8, "crop_pct": 0.8}, (15, 10), (3, 1, 11, 9)),
    ],
)
def test_resizing_and_cropping(config, scaled, box):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30), np.uint8))
    steps = Preprocessor(json.dumps(config), "p.json")
    assert steps.resized(image, steps.size) == image.resize(scaled, Image.Resampling.BILINEAR).crop(box)


@pytest.mark.parametrize(
    ("path", "message"),
    [("photos/dog/2.jpg", r"dog.2\.jpg: cannot be read as a picture"), ("photos/3.png", "is in no class's folder")],
)
def test_a_bad_picture_is_named_before_the_first_step(path, message):
    folder()
    Path(path).write_bytes(b"\xff\xd8\xff")
    with pytest.raises(TracefoldError, match=message):
        tracefold.train(linear(), "photos", on_step=lambda *_: pytest.fail("it took a step"))


def test_other_files_are_not_left_out_in_silence():
    Path(folder(), "dog", "2.heic").write_bytes(b"")
    assert "2.heic" in tracefold.evaluate(linear(), "photos")["notes"][-1]


def test_a_folder_of_splits_is_not_taken_for_classes():
    folder(name="set/train"), folder(name="set/test")
    with pytest.raises(TracefoldError, match="holds a folder for each class"):
        tracefold.train(linear(), "set")


@pytest.mark.parametrize(("config", "message"), [({"size": 9}, "6 x 4 pixels"), ({"do_pad": True}, "asks for do_pad")])
def test_a_preprocessor_that_cannot_be_followed_is_refused(config, message):
    Path("p.json").write_text(json.dumps(config))
    with pytest.raises(TracefoldError, match=message):
        tracefold.evaluate(linear(), folder(), preprocessor="p.json")
