import contextlib
import io
import struct
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps

from tests.images.pairs import picture, pixels
from torchdata_kit import DataError
from torchdata_kit.images.pixels import decode_image, fit_image


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


@given(st.integers(1, 60), st.integers(1, 60), st.integers(1, 40))
def test_a_png_has_the_pixels_of_a_plain_resize(width, height, size):
    data = picture(width, height)
    shape = (size, height * size // width) if width < height else (width * size // height, size)
    png = fit_image(data, "a.jpg", size, "png")
    Image.open(io.BytesIO(png)).verify()
    assert pixels(png) == pixels(Image.open(io.BytesIO(data)).resize(shape))


def test_a_side_is_never_511():
    assert int(512 / 49 * 49) == 511
    assert pixels(fit_image(picture(49, 49), "a.jpg", 512, "png"))[1] == (512, 512)


@pytest.mark.parametrize("orientation", range(10))
def test_exif_rotation_is_applied_once(orientation):
    data = picture(exif=exif(orientation))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert pixels(fit_image(data, "a.jpg", 16, "png")) == pixels(upright)
    jpeg = fit_image(data, "a.jpg", 16, "jpeg")
    assert ImageOps.exif_transpose(Image.open(io.BytesIO(jpeg))).size == upright.size
    assert (jpeg == data) == (not 2 <= orientation <= 8)


@pytest.mark.parametrize(
    "options", [{"mode": "L"}, {"mode": "CMYK"}, {"format": "PNG", "mode": "RGBA"}, {"height": 17}]
)
def test_only_an_rgb_jpeg_of_the_right_size_is_passed_through(options):
    image = Image.open(io.BytesIO(fit_image(picture(**options), "a.jpg", 16, "jpeg")))
    assert (image.format, image.mode, image.height) == ("JPEG", "RGB", 16)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("is_lenient", [False, True])
@pytest.mark.parametrize("image_format", ["png", "jpeg"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"format": "PNG"}])
def test_an_image_cut_anywhere_is_refused(monkeypatch, options, image_format, is_lenient):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", is_lenient)
    data = picture(**options)
    fit_image(data + b"a trailer", "a.jpg", 16, image_format)
    for length in range(0, len(data) - 12 * ("format" in options), 3):  # PNG's end has no pixels.
        with pytest.raises(DataError, match=r"a\.jpg"):
            fit_image(data[:length], "a.jpg", 16, image_format)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [10_001, 60_000])
def test_over_100_megapixels_is_refused_from_the_header(side):
    data = picture(format="PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    data = data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    with pytest.raises(DataError, match="100 megapixels"):
        decode_image(data, "a.png")


def test_a_sliver_is_not_enlarged_past_a_limit():
    with pytest.raises(DataError, match=r"512 x 2048000.*100 megapixels"):
        fit_image(picture(1, 4000), "a.jpg", 512, "png")
    with pytest.raises(DataError, match="too long for a JPEG"):
        fit_image(picture(1, 200), "a.jpg", 512, "jpeg")


def test_a_format_that_needs_another_program_is_not_opened():
    with pytest.raises(DataError, match="not a JPEG"):
        decode_image(picture(format="EPS"), "a.jpg")


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["JPEG", "PNG", "WEBP"]), st.integers(0, 400), st.binary(max_size=8))
def test_a_damaged_image_raises_only_data_errors(image_format, position, noise):
    data = picture(format=image_format, exif=exif(6))
    with contextlib.suppress(DataError):
        fit_image(data[:position] + noise + data[position + len(noise) :], "a.jpg", 4, "png")
