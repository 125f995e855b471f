"""Running the app in a thread of its own, while the caller's thread runs the model."""

import signal
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack

import uvicorn

from stockade.serving.addresses import url_of
from stockade.serving.api_keys import ApiKeys
from stockade.serving.app import make_app
from stockade.serving.batching import Batcher
from stockade.serving.protocol import Signature


class Server:
    def __init__(self, listener: socket.socket, signature: Signature, batcher: Batcher, keys: ApiKeys | None) -> None:
        self.url, self._listener, self._batcher = url_of(listener), listener, batcher
        config = uvicorn.Config(
            make_app(signature, batcher, keys),
            http="h11",  # which bounds the size of headers
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,  # a careless client may put its key in the URL
            server_header=False,
            proxy_headers=False,
            timeout_graceful_shutdown=10,
        )
        self._web = uvicorn.Server(config)

    def stop(self) -> None:
        """From any thread. Requests in hand get 10 seconds to finish."""
        self._web.should_exit = True

    def run(self, ready: Callable[[Server], object]) -> None:
        """Until `stop`, Ctrl-C or SIGTERM."""
        web = threading.Thread(target=self._web.run, args=([self._listener],), daemon=True)
        with ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    undo.callback(signal.signal, number, signal.signal(number, lambda *_: self.stop()))
            web.start()
            undo.callback(web.join)
            undo.callback(self.stop)
            while web.is_alive() and not self._web.started:
                web.join(0.01)
            if self._web.started:
                ready(self)
            while web.is_alive():
                self._batcher.step(patience=0.1)
            if not self._web.should_exit:
                raise RuntimeError("The web server stopped by itself.")
