"""An engine that answers with the text of its weights, which it gets as the built-in engines do.

It does not start if they say `broken`. With --hold PATH, it waits for that file after it has read.
"""

import os
import time
from pathlib import Path

from fma_ray import Engine, asgi
from fma_ray.cli_flags import flag_value


class ReaderEngine(Engine):
    """Reads its weights once, and answers every request with them."""

    def __init__(self, spec):
        super().__init__(spec)
        self.weights = Path(spec.model, "model.safetensors").read_text()
        print("The weights have been read.")
        while (hold := flag_value(spec.args, "--hold")) and not Path(hold).exists():
            time.sleep(0.005)
        if self.weights == "broken":
            raise RuntimeError("these weights are broken")

    async def __call__(self, scope, receive, send):
        await asgi.send_json(send, {"weights": self.weights, "pid": os.getpid()})

    async def sleep(self):
        pass

    async def wake(self):
        pass
