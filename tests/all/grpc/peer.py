"""A scripted grpcio server and grpcio's own client, driven over standard input by grpcio.rs.

It prints its port. Then `call NAME<tab>SCRIPT<tab>SECONDS<tab>CONFIG` makes that call and prints its
code, and `seen NAME` prints the grpc-previous-rpc-attempts of each attempt that had that name.
"""

import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import grpc

CODES = {code.value[0]: code for code in grpc.StatusCode}
seen: dict[str, list[str]] = defaultdict(list)


def say(request: bytes, context: grpc.ServicerContext) -> bytes:
    metadata = dict(context.invocation_metadata())
    attempts, steps = seen[metadata["x-name"]], metadata["x-script"].split(",")
    step = steps[min(len(attempts), len(steps) - 1)]
    attempts.append(metadata.get("grpc-previous-rpc-attempts", "-"))
    for word in step.split():
        name, _, value = word.partition("=")
        if name == "sleep":
            time.sleep(int(value) / 1000)
        elif name == "push":
            context.set_trailing_metadata([("grpc-retry-pushback-ms", value)])
        elif name == "headers":
            context.send_initial_metadata([("x-committed", "yes")])
        elif name != "ok":
            context.abort(CODES[int(name)], "as scripted")
    return request


def call(port: int, name: str, script: str, seconds: str, config: str) -> int:
    # grpcio keeps one throttle for each target name, so each call gets a target of its own.
    target = f"ipv4:127.0.0.1:{port}" + f",127.0.0.1:{port}" * len(seen)
    options = [("grpc.service_config", config), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(target, options) as channel:
        try:
            metadata = [("x-name", name), ("x-script", script)]
            channel.unary_unary("/test.Echo/Say")(b"", timeout=float(seconds), metadata=metadata)
        except grpc.RpcError as error:
            return int(error.code().value[0])
    return 0


def main() -> None:
    methods = {"Say": grpc.unary_unary_rpc_method_handler(say)}
    server = grpc.server(ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler("test.Echo", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    for line in sys.stdin:
        verb, _, rest = line.rstrip("\n").partition(" ")
        print(call(port, *rest.split("\t")) if verb == "call" else " ".join(seen[rest]), flush=True)
    server.stop(0)


if __name__ == "__main__":
    main()
