"""Answers calls to a module's functions: a JSON line on stdin for each call, and one on descriptor 3 for its reply."""

import asyncio
import importlib
import inspect
import json
import sys
import traceback

module = importlib.import_module(sys.argv[1])
with open(3, "w") as replies:
    for line in sys.stdin.buffer:
        name, keywords = json.loads(line)
        try:
            result = getattr(module, name)(**keywords)
            if inspect.iscoroutine(result):
                result = asyncio.run(result)
            reply = json.dumps({"result": result}, allow_nan=False)
        except Exception:
            reply = json.dumps({"error": traceback.format_exc()})
        print(reply, file=replies, flush=True)
