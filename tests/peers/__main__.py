"""The worker of `call_peer`: reads pickled calls from standard input, and writes (result, traceback) for each."""

import os
import pickle
import sys
import traceback
from pkgutil import resolve_name

with os.fdopen(os.dup(1), "wb") as responses:
    os.dup2(2, 1)  # the libraries print to standard output
    while sys.stdin.buffer.peek(1):
        function_name, arguments, keywords = pickle.load(sys.stdin.buffer)
        try:
            response = pickle.dumps((resolve_name(function_name)(*arguments, **keywords), None))
        except Exception:
            response = pickle.dumps((None, traceback.format_exc()))
        responses.write(response)
        responses.flush()
