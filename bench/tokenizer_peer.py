"""Loads and encodes with tokenizers 1.0, which cannot be installed beside transformers: tokenizer_peer.py FILE TEXT"""

import sys
import time
from pathlib import Path

from tokenizers import Tokenizer

started = time.perf_counter()
tokenizer = Tokenizer.from_file(sys.argv[1]).compile()  # type: ignore[attr-defined]
encoding = tokenizer.encode(Path(sys.argv[2]).read_text("utf-8"))
print(f"{len(encoding)} tokens in {time.perf_counter() - started} s")
