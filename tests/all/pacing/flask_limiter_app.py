"""A server behind Flask-Limiter. The arguments are the strategy and the port."""

import logging
import sys

from flask import Flask
from flask_limiter import Limiter

logging.getLogger("werkzeug").setLevel(logging.ERROR)
app = Flask(__name__)
limiter = Limiter(
    lambda: "all",
    app=app,
    default_limits=["150 per 2 seconds"],
    headers_enabled=True,
    strategy=sys.argv[1],
    storage_uri="memory://",
)


@app.post("/")
def work() -> str:
    return "ok"


# The limiter's storage in memory is not safe for threads.
app.run("127.0.0.1", int(sys.argv[2]), threaded=False)
