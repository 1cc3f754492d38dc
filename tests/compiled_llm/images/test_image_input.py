"""Files as people save them, bad ones, and where images may come from."""

import contextlib
import http.server
import io
import itertools
import os
import struct
import threading
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from compiled_llm import SamplingParams
from compiled_llm.images import sources
from compiled_llm.images.decoding import open_image, upright_rgb
from compiled_llm.images.sources import read_source
from compiled_llm.requests.inputs import RequestError
from model_executor.config import ModelConfig
from tests.support.engines import start
from tests.support.vision import IMAGE_TOKEN, asking, data_url, file_of, picture

PNG = file_of(picture(1))


def _turned():
    (exif := Image.Exif())[0x0112] = 6
    return file_of(picture(1), "JPEG", exif=exif)


def _translucent(mode):
    (image := picture(1).convert(mode)).putalpha(picture(2).convert("L"))
    return file_of(image)


def _claiming(width, height):
    """A small PNG whose header promises so many pixels."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def _tiled(side):
    """A small TIFF that claims such tiles. Pillow would not write their tags."""
    file = file_of(picture(1), "TIFF", tiffinfo={60000: side, 60001: side})
    for stand_in, tag in ((60000, 322), (60001, 323)):
        file = file.replace(struct.pack("<H", stand_in), struct.pack("<H", tag), 1)
    return file


FILES = {
    "rotated": _turned(),
    "palette": file_of(picture(1).quantize(8), transparency=2),
    "grey": file_of(picture(1).convert("L")),
    "one bit": file_of(picture(1).convert("1")),
    "16 bits": file_of(picture(1).convert("L").convert("I;16")),
    "alpha": _translucent("RGB"),
    "grey and alpha": _translucent("L"),
    "cmyk": file_of(picture(1).convert("CMYK"), "JPEG"),
    "animated": file_of(picture(1), "GIF", save_all=True, append_images=[picture(2)]),
    "two views": file_of(picture(1), "MPO", save_all=True, append_images=[picture(2)]),
    **{kind: file_of(picture(1), kind) for kind in ("WEBP", "BMP", "TIFF")},
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_gives_the_pixels_of_transformers_loader(kind):
    from transformers.image_utils import load_image

    expected = np.array(load_image(data_url(FILES[kind])))
    assert expected.shape == ((61, 43, 3) if kind == "rotated" else (43, 61, 3))
    for source in (FILES[kind], Image.open(io.BytesIO(FILES[kind]))):
        assert np.array_equal(upright_rgb(open_image(source, 10_000)), expected)


@pytest.mark.parametrize(("kind", "dtype"), [("PNG", "<u2"), ("TIFF", ">u2"), ("TIFF", "<i4")])
def test_grey_in_16_bits_is_scaled_and_not_clipped(kind, dtype):
    grey = picture(1).convert("L")
    file = file_of(Image.fromarray((np.array(grey, int) * 257).astype(dtype)), kind)
    assert np.array_equal(upright_rgb(open_image(file, 10_000)), grey.convert("RGB"))


@pytest.fixture(scope="module")
def llm(vision_model):
    options = {"limit_mm_per_prompt": {"image": 4}, "max_model_len": 100}
    with start(vision_model("gemma3"), optimization_level=0, **options) as llm:
        yield llm


def showing(image, text="<start_of_image>", **more):
    return {"prompt": text, "multi_modal_data": {"image": image}, **more}


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (showing(PNG[: len(PNG) // 2]), "image 1 is refused: it is damaged"),
        (showing([PNG, b"<svg/>"]), "image 2 is refused: it is damaged, or in none of the formats"),
        (showing(b""), "damaged"),
        (showing(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n"), "none of the formats"),
        (showing(_claiming(9000, 9000)), "9000 x 9000 pixels, and max_image_pixels is 67108864"),
        (showing(_claiming(10**6, 10**6)), "max_image_pixels"),
        (showing(Image.new("RGB", (1, 201))), "200 times"),
        (showing(np.zeros((9, 9, 3))), "uint8"),
        (showing(file_of(Image.new("F", (9, 9), 0.5), "TIFF")), "floats"),
        (showing(file_of(Image.new("I", (9, 9), -5), "TIFF")), "signed"),
        (showing(_tiled(2**14)), "its tiles measure"),
        (showing(3), "must be a PIL image"),
        (showing("data:image/png;base64,@@@@"), "not base64"),
        (showing("data:image/png,abc"), "must have the form"),
        (showing("cat.png"), "must begin with"),
        (showing("file:///cat.png"), "--allowed-local-media-path"),
        (showing("http://127.0.0.1:9/cat.png"), "--allowed-media-domains"),
        (showing([PNG] * 5), "5 images, and limit_mm_per_prompt allows 4"),
        (showing([PNG] * 4), "at least 100 tokens"),
        (showing(PNG, "No place."), "0 of the placeholder <start_of_image> for 1"),
        (showing(PNG, "<start_of_image><image>"), "must not hold that token"),
        (showing(PNG, mm_processor_kwargs={"size": {"height": 10**5}}), "cannot set 'size'"),
        (showing(PNG, mm_processor_kwargs={"pan_and_scan_max_num_crops": 999}), "from 1 to 64"),
        ({"prompt": "a", "multi_modal_data": {"video": PNG}}, "only 'image'"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_image_is_refused_by_its_cause(llm, prompt, message):
    with pytest.raises(RequestError, match=message):
        llm.generate(prompt)


def test_the_pixels_of_a_whole_prompt_are_limited(llm, monkeypatch):
    monkeypatch.setattr("compiled_llm.images.reader.MAX_PROMPT_PIXELS", 61 * 43)
    with pytest.raises(RequestError, match="first 2 images have 5246 pixels"):
        llm.generate(showing([PNG, PNG, b"never read"]))


def test_a_placeholder_in_the_text_of_a_chat_stays_text(llm):
    conversation = asking(PNG, "<image> <start_of_image>")
    (output,) = llm.chat(conversation, SamplingParams(max_tokens=1), use_tqdm=False)
    assert output.prompt_token_ids.count(IMAGE_TOKEN) == 25
    assert "<\u200bimage> <\u200bstart_of_image>" in output.prompt


def test_a_model_that_cannot_take_the_image_says_why(vision_model, tiny_llama):
    for model, message in ((tiny_llama, "reads only text"), (vision_model("gemma3"), "must run in one step")):
        with (
            start(model, optimization_level=0, max_num_batched_tokens=24) as llm,
            pytest.raises(RequestError, match=message),
        ):
            llm.chat(asking(PNG))


def test_base64_may_be_wrapped_unpadded_or_for_urls():
    head, data = data_url(PNG + b"\xff\xfe\xff\xfb").split(",")
    for spelling in (
        f"{data[:60]}\r\n{data[60:]}",
        data.rstrip("="),
        data.replace("+", "-").replace("/", "_"),
    ):
        assert read_source(f"{head},{spelling}", ModelConfig("m")) == PNG + b"\xff\xfe\xff\xfb"


def test_only_regular_files_within_the_allowed_folder_are_read(tmp_path, monkeypatch):
    (allowed := tmp_path / "media").mkdir()
    (tmp_path / "media-2").mkdir()
    for name in ("media/a b.png", "media-2/a.png", "secret.png"):
        (tmp_path / name).write_bytes(PNG)
    for name, target in {
        "inside": allowed / "a b.png",
        "outside": tmp_path / "secret.png",
        "up": tmp_path,
        "loop": allowed / "loop",
    }.items():
        (allowed / name).symlink_to(target)
    os.mkfifo(allowed / "pipe")
    config, base = ModelConfig("m", allowed_local_media_path=str(allowed)), allowed.as_uri()
    assert read_source(f"{base}/a%20b.png", config) == read_source(f"{base}/inside", config) == PNG
    for ending in (
        "/../secret.png",
        "/%2e%2e/secret.png",
        "/../none.png",
        "/outside",
        "/up/secret.png",
        "/loop/../outside",
        "-2/a.png",
        "/%00",
    ):
        with pytest.raises(RequestError, match=r"not within|not a valid URL"):
            read_source(base + ending, config)
    for ending, message in (
        ("/pipe", "not a regular file"),
        ("", "cannot read"),
        ("/none.png", "cannot read"),
    ):
        with pytest.raises(RequestError, match=message):
            read_source(base + ending, config)
    monkeypatch.setattr(sources, "MAX_IMAGE_BYTES", len(PNG) - 1)
    with pytest.raises(RequestError, match="larger than the limit"):
        read_source(f"{base}/inside", config)


@pytest.fixture
def site(monkeypatch):
    """On loopback, under the two names 127.0.0.1 and localhost. It notes each request's host and path."""
    monkeypatch.setenv("no_proxy", "*")
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.headers["Host"].partition(":")[0], self.path))
            if self.path == "/long-header":
                with contextlib.suppress(OSError):
                    self.wfile.write(b"HTTP/1.0 404 No\r\n" + (b"A: " + b"a" * 8000 + b"\r\n") * 50 + b"\r\n")
                return
            _, redirects, target = self.path.partition("/to/")
            self.send_response(302 if redirects else 200 if self.path == "/a.png" else 404)
            if redirects:
                self.send_header("Location", target)
            self.end_headers()
            self.wfile.write(PNG)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.server_port, seen
        server.shutdown()


def test_only_allowed_hosts_are_asked_even_after_a_redirect(site, tmp_path, monkeypatch):
    (port, seen), config = site, ModelConfig("m", allowed_media_domains=["127.0.0.1"])
    good, other = f"http://127.0.0.1:{port}", f"http://localhost:{port}"
    (tmp_path / "a.png").write_bytes(PNG)
    assert read_source(f"{good}/a.png", config) == read_source(f"{good}/to/{good}/a.png", config) == PNG
    for url, message in {
        f"{other}/a.png": "not among the hosts",
        f"{good}/to/{other}/a.png": "not among the hosts",
        f"http://127.0.0.1@localhost:{port}/a.png": "not among the hosts",
        f"{good}/to/{tmp_path.as_uri()}/a.png": "cannot fetch",
        f"{good}/to/ftp://localhost:{port}/a.png": "cannot fetch",
        f"{good}/none.png": "404",
    }.items():
        with pytest.raises(RequestError, match=message):
            read_source(url, config)
    assert {host for host, _ in seen} == {"127.0.0.1"}
    assert read_source(f"{other}/a.png", ModelConfig("m", allowed_media_domains=["*"])) == PNG
    for name, limit, message in (
        ("MAX_IMAGE_BYTES", 99, "larger than"),
        ("_DOWNLOAD_SECONDS", -1, "longer than"),
    ):
        monkeypatch.setattr(sources, name, limit)
        with pytest.raises(RequestError, match=message):
            read_source(f"{good}/a.png", config)


def test_the_deadline_holds_while_headers_come_in(site, monkeypatch):
    """Each look at the clock takes a second, and the headers take about 50 reads."""
    monkeypatch.setattr(sources, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    with pytest.raises(RequestError, match="longer than 30 s"):
        read_source(
            f"http://127.0.0.1:{site[0]}/long-header", ModelConfig("m", allowed_media_domains=["127.0.0.1"])
        )
