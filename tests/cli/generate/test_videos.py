"""Video files: decoding, and a tiny Qwen with its own processor through the command."""

import importlib.util
import io

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from prelayer.engine.inputs import decoding
from support.chats import asking, own_answer
from support.vision_models import vision_model
from tiny_folder import word_tokenizer
from tiny_models import MERGE, PATCH
from transformers.video_utils import VideoMetadata

av = pytest.importorskip("av")

FRAMES = np.random.default_rng(0).integers(0, 256, (40, 16, 24, 3), dtype=np.uint8)


def encoded(kind="matroska", codec="ffv1", pixels="bgr0", rotation=0, **options):
    """10 frames a second. By default without loss, in a format that states no count of frames."""
    with av.open(file := io.BytesIO(), "w", kind, options=options) as container:
        stream = container.add_stream(codec, rate=10, width=24, height=16, pix_fmt=pixels)
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in [*(av.VideoFrame.from_ndarray(frame, "rgb24") for frame in FRAMES), None]:
            container.mux(stream.encode(frame))
    return file.getvalue()


def mp4(**options):
    return encoded("mp4", "mpeg4", "yuv420p", **options)


def decoded(data, indices=None):
    decoding.start_request()
    return decoding.video(io.BytesIO(data), indices and (lambda metadata: indices))


def test_the_frames_that_the_processor_asks_for():
    frames, metadata = decoded(encoded(), [0, 7, 7, 39])
    assert np.array_equal(frames, FRAMES[[0, 7, 7, 39]])
    assert (metadata.total_num_frames, metadata.fps, metadata.timestamps) == (40, 10, [0, 0.7, 0.7, 3.9])
    assert np.array_equal(decoded(encoded())[0], FRAMES)


def test_a_phone_video_is_turned_upright():
    frames, metadata = decoded(mp4(rotation=90))
    assert np.array_equal(frames, np.rot90(decoded(mp4())[0], 1, (1, 2)))
    assert (metadata.height, metadata.width) == (24, 16)


def test_cut_and_oversized_videos_are_refused(monkeypatch):
    for data in (encoded(), encoded("avi"), mp4()):
        with pytest.raises(ValueError, match="cut or damaged|Invalid data"):
            decoded(data[: len(data) * 2 // 3], [0])
    for name, limit in {
        "MAX_FRAMES": 39,
        "MAX_SAMPLED_FRAMES": 39,
        "MAX_PIXELS": 383,
        "MAX_REQUEST_PIXELS": 15359,
    }.items():
        with monkeypatch.context() as patched:
            patched.setattr(decoding, name, limit)
            with pytest.raises(ValueError, match=f"limit (of|is) {limit}"):
                decoded(encoded())


def test_a_playlist_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.mkv").write_bytes(encoded())
    with pytest.raises(ValueError, match="Invalid"):
        decoded(b"ffconcat version 1.0\nfile a.mkv\n")


def save_tiny_qwen(model_type, folder):
    """The tokenizer has the model's ids: 120 to 123 are its placeholders and their brackets."""
    marks = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    tokenizer = word_tokenizer(
        ["<pad>", "<unk>", "<end>", "user", "assistant", *(f"x{i}" for i in range(115)), *marks], []
    )
    template = (
        "{% for m in messages %}{{ m.role }} {% for part in m.content %}{{ part.text if part.type == 'text' else "
        "'<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }} {% endfor %}{% endfor %}assistant"
    )
    sizes = {"patch_size": PATCH, "merge_size": MERGE, "size": {"shortest_edge": 16, "longest_edge": 4096}}
    videos, kind = {
        "qwen2_5_vl": (transformers.Qwen2VLVideoProcessor, transformers.Qwen2_5_VLProcessor),
        "qwen3_vl": (transformers.Qwen3VLVideoProcessor, transformers.Qwen3VLProcessor),
    }[model_type]
    processor = kind(transformers.Qwen2VLImageProcessor(**sizes), tokenizer, videos(**sizes), chat_template=template)
    model = vision_model(model_type)
    model.save_pretrained(folder), processor.save_pretrained(folder)
    return model, processor


@pytest.mark.torchvision
@pytest.mark.skipif(not importlib.util.find_spec("torchvision"), reason="Qwen's processors need torchvision")
@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl"])
def test_videos_and_images_through_qwen_s_own_processor(serve, tmp_path, model_type):
    model, processor = save_tiny_qwen(model_type, tmp_path / "model")
    (tmp_path / "a.mkv").write_bytes(encoded())
    (tmp_path / "cut.mkv").write_bytes(encoded()[:20000])
    Image.fromarray(FRAMES[0]).save(tmp_path / "a.png")
    video, image = (
        {"type": "video", "video": torch.from_numpy(FRAMES)},
        {"type": "image", "image": Image.fromarray(FRAMES[0])},
    )
    named = {"type": "video_url", "video_url": {"url": "a.mkv"}}
    cases = [([video], [named], {}), ([video], [named], {"fps": 1}), ([image, video], ["a.png", named], {"fps": 3})]
    expected = [
        own_answer(
            model,
            processor,
            asking(*parts, text="x1"),
            video_metadata=[[VideoMetadata(40, 10.0, 24, 16, 4.0)]],
            **options,
        )
        for parts, _, options in cases
    ]
    lines = [asking(*parts, text="x1", mm_processor_kwargs=options) for _, parts, options in cases]
    _, (*answers, cut), _ = serve(
        [*lines, asking({"type": "video", "path": "cut.mkv"})], "--model", tmp_path / "model", "--ignore-eos"
    )
    assert [answer.get("error") or answer["token_ids"] for answer in answers] == expected
    assert len({answer["prompt_tokens"] for answer in answers}) == 3
    assert "video 'cut.mkv' cannot be read: it is cut or damaged" in cut["error"]
