"""A folder of images as a job."""

import json
import os

from support.chats import asking, noise


def test_each_image_and_page_is_a_request(serve, tmp_path):
    (folder := tmp_path / "scans" / "sub").mkdir(parents=True)
    odd = ["data:a.png", "sub/b.JPG", "x#page=1.png", "~ é\n%20.Png", os.fsdecode(b"\xe9.png")]
    for seed, name in enumerate(odd):
        noise(seed).save(folder.parent / name)
    for name in ("letter.PDF", "fax.tif"):
        noise(7).save(folder / name, save_all=True, append_images=[noise(8)])
    for name in ("bad.pdf", "bad.png", "notes.txt", "._b.JPG"):
        (folder / name).write_text("no image")
    os.mkfifo(folder / "pipe.pdf")
    (folder / "loop").symlink_to(folder.parent)

    output = folder.parent / "out.jsonl"
    flags = "--images", folder.parent, "--prompt", "w1 w2", "--output", output
    status, _, err = serve(None, *flags)
    answers = {answer["id"]: answer for answer in map(json.loads, output.read_text().splitlines())}
    pages = [f"sub/{name}#page={page}" for name in ("letter.PDF", "fax.tif") for page in (1, 2)]
    assert {name for name in answers if "error" not in answers[name]} == {*odd[:-1], r"\xe9.png", *pages}
    assert {name for name in answers if "error" in answers[name]} == {"sub/bad.pdf", "sub/bad.png", "sub/pipe.pdf"}
    assert (status, "left out: 2 (1 .jpg, 1 .txt)" in err) == (1, True)
    names = ["sub/b.JPG", *pages]
    alone = serve([asking(f"scans/{name}") for name in names])[1]
    assert [answers[name]["text"] for name in names] == [answer["text"] for answer in alone]

    noise(9).save(folder.parent / "a.png")
    err = serve(None, *flags)[2]
    assert "left out: 2 (" in err
    assert "Done: 1 answered, 3 failed, 9 answered before" in err


def test_a_folder_without_images_is_refused(serve, tmp_path):
    assert f"--images {tmp_path} holds no images" in serve(None, "--images", tmp_path, "--prompt", "w1")[2]
    assert f"--images {tmp_path}/no: No such file" in serve(None, "--images", tmp_path / "no", "--prompt", "w1")[2]
