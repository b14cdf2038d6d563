"""Which kernels each recipe launches on each GPU, against the record in `launches/`.

After an intended change, write it again and read the difference:

    python tests/offline/record_launches.py tests/offline/launches
"""

import subprocess
import sys
from pathlib import Path

OFFLINE = Path(__file__).parent


def test_launches_are_as_recorded_and_at_most_12_frames_deep(tmp_path):
    printed = subprocess.check_output([sys.executable, OFFLINE / "record_launches.py", tmp_path], text=True)
    got, want = (
        {p.name: p.read_text("utf-8") for p in at.iterdir()} for at in (tmp_path, OFFLINE / "launches")
    )
    assert got.keys() == want.keys()
    for name in want:
        assert got[name].splitlines() == want[name].splitlines(), name
    assert int(printed.split()[-1]) <= 12, printed
