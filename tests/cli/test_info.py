import json

import torch
from prelayer.cli import main


def test_info(capsys):
    assert main(["info", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["torch"] == torch.__version__
    assert facts["backend"] == ("cuda" if torch.cuda.is_available() else "cpu")
