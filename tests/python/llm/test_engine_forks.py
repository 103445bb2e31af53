"""An LLM's process is forked, as multiprocessing does by default."""

import subprocess
import sys

from checkpoints import random_model, save

SCRIPT = """
import os, sys, threading
from fulmen import LLM, SamplingParams

say = lambda line: os.write(1, f"{line}\\n".encode())  # In one piece, beside the other forks'.
free = SamplingParams(max_tokens=100, ignore_eos=True)
choice = SamplingParams(structured_outputs={"choice": ["yes"]})
llm = LLM(sys.argv[1], device="cpu", threads=2)
llm.generate("a", choice)
stream, done = llm.stream("a", free), threading.Event()
busy = threading.Thread(target=lambda: [llm.generate("a", free) for _ in iter(done.is_set, True)])
busy.start()
for _ in range(3):
    if os.fork() == 0:
        for use in (lambda: llm.generate("a", choice), lambda: list(stream), llm.stats):
            try:
                use()
            except RuntimeError as error:
                say(str(error).partition(",")[0])
        llm.close()
        say(LLM(sys.argv[1], device="cpu", threads=2).generate("a", free)[0].token_ids)
        sys.exit()
done.set()
busy.join()
assert [os.wait()[1] for _ in range(3)] == [0] * 3
assert llm.generate("b", choice)[0].text == "yes"
"""


def test_a_fork_is_refused_its_parent_s_llm_and_can_open_its_own(tmp_path):
    script = f"import sys; sys.path[:] = {sys.path!r}\n{SCRIPT}"
    argv = [sys.executable, "-Wignore", "-c", script, save(random_model("llama"), tmp_path)]
    result = subprocess.run(argv, capture_output=True, text=True, timeout=200, check=False)
    assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr
    lines = result.stdout.splitlines()
    assert lines.count("this LLM belongs to the process that opened it") == 9
    assert len({line for line in lines if line.startswith("[")}) == 3
