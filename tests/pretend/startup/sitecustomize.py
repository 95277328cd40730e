"""Python imports this as it starts, for run.py has put its folder on PYTHONPATH."""

import atexit
import json
import os
import traceback

if described := os.environ.get("PRETEND_DEVICE"):
    try:
        import pretend

        architectures, options = json.loads(described)
        context = pretend.device(*architectures, **options)
        context.__enter__()
    except Exception:  # Python would carry on, on the CPU
        traceback.print_exc()
        os._exit(1)
    atexit.register(context.__exit__, None, None, None)
