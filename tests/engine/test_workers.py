"""The processes that read media, and the thread that encodes them."""

import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest
from prelayer.engine import LLM
from support.chats import noise, own_answer, showing

SCRIPT = """
import sys, psutil, transformers
from PIL import Image
from prelayer.engine import LLM

class Own(transformers.CLIPImageProcessorPil):  # as in a notebook, where no other process could import it
    pass

print("started")
model = transformers.AutoModelForImageTextToText.from_pretrained(sys.argv[1])
processor = transformers.AutoProcessor.from_pretrained(sys.argv[1])
processor.tokenizer(["w1"] * 100)
processor.image_processor = Own(size={"shortest_edge": 32}, crop_size=32)
llm = LLM(model, processor)
content = [{"type": "image", "image": Image.new("RGB", (9, 9))}]
print(llm.generate([{"messages": [{"role": "user", "content": content}]}])[0].finish_reason)
print(*(child.pid for child in psutil.Process().children(recursive=True)), flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_script_needs_no_guard_and_leaves_no_process(tiny_llava, tmp_path, is_killed):
    (tmp_path / "script.py").write_text(SCRIPT)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, tmp_path / "script.py", tiny_llava], text=True, **pipes) as process:
        started, reason, pids = (process.stdout.readline().strip() for _ in range(3))
        children = [psutil.Process(int(pid)) for pid in pids.split()]
        if is_killed:
            process.kill()
        out, err = process.communicate(timeout=60)  # which ends when the workers have closed stderr too
    assert (started, reason, len(children), out) == ("started", "length", 2, "")
    assert "fork" not in err
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, timeout=10)[1])


def test_close_ends_the_workers_and_they_hold_no_file_of_the_caller_s(llava):
    before, (reader, writer) = set(psutil.Process().children(recursive=True)), os.pipe()
    with LLM(*llava) as llm, open(reader) as pipe:
        llm.generate([showing(noise(i)) for i in range(9)])
        os.close(writer)
        assert pipe.read() == ""
        assert set(psutil.Process().children(recursive=True)) > before
    assert set(psutil.Process().children(recursive=True)) == before


def test_a_worker_that_dies_takes_one_request_with_it(llava, monkeypatch):
    kind, engine = type(llava[1].image_processor), os.getpid()
    expected, own = own_answer(*llava, showing(noise(0))), kind.preprocess

    def fragile(processor, images, *arguments, **options):
        assert os.getpid() != engine
        if "size=9x9" in repr(images):
            os.kill(os.getpid(), signal.SIGKILL)
        if "size=8x8" in repr(images):
            bytearray(psutil.virtual_memory().total)
        return own(processor, images, *arguments, **options)

    monkeypatch.setattr(kind, "preprocess", fragile)
    with LLM(*llava, max_new_tokens=6) as llm:
        for _ in range(2):
            killed, greedy, good = llm.generate([showing(noise(0, 9, 9)), showing(noise(0, 8, 8)), showing(noise(0))])
            assert "the process that was reading its media died" in killed.error
            assert "MemoryError" in greedy.error
            assert good.token_ids == expected


@pytest.mark.gpu
def test_steps_go_on_while_the_encoder_is_busy(llava, full_float32):
    model, processor, decoded, waits = llava[0].cuda(), llava[1], threading.Event(), []
    expected = own_answer(model, processor, showing(noise(1)))
    hook = model.model.vision_tower.register_forward_hook(lambda *_: waits.append(not waits or decoded.wait(60)))
    with LLM(model, processor, max_new_tokens=6) as llm:
        llm.generate([showing(noise(0))])  # the probe, for which steps do wait
        text = {"prompt": "w1", "max_tokens": 50, "stop": lambda tokens: len(tokens) == 50 and decoded.set()}
        assert llm.generate([text, showing(noise(1))])[1].token_ids == expected
    hook.remove()
    assert waits == [True, True]
