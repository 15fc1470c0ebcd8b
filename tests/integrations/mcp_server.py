"""A small MCP server that can misbehave: `python mcp_server.py LOG [MODE]`.

It has no imports to wait for, and writes each message that it gets to the file LOG.
"""

import json
import os
import subprocess
import sys
import time

ANY = {"type": "object"}
ECHO = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
ODD_NAMES = ["a.b", "a/b", "a_b", "x" * 70 + "1", "x" * 70 + "2"]
TOOLS = [
    {"name": "echo", "inputSchema": ECHO, "annotations": {"readOnlyHint": True}},
    *(
        {"name": name, "inputSchema": ANY}
        for name in ["reply", "refuse", "env", "wait", "die", "last_words", "slow", *ODD_NAMES]
    ),
]
BROKEN = {
    "remote-ref": ANY | {"properties": {"a": {"$ref": "other.json"}}},
    "bad-type": ANY | {"properties": {"a": {"type": "text"}}},
    "bad-properties": ANY | {"properties": 5},
    "no-object": {"type": "string"},
    "no-schema": None,
}


def text(words):
    return {"result": {"content": [{"type": "text", "text": words}]}}


def respond(message, mode, send):
    """The answer to a request, or None for none."""
    params = message.get("params", {})
    match message["method"]:
        case "initialize":
            about = {"serverInfo": {"name": "test", "version": "1"}, "capabilities": {"tools": {}}}
            return {"result": about | {"protocolVersion": params["protocolVersion"]}}
        case "tools/list" if mode == "changing":
            with open(sys.argv[1] + ".tools") as file:
                return json.load(file)
        case "tools/list" if mode == "endless":
            return {"result": {"tools": [], "nextCursor": "again"}}
        case "tools/list" if mode == "crowded":
            return {"result": {"tools": TOOLS * 100, "nextCursor": "again"}}
        case "tools/list" if mode in BROKEN:
            return {"result": {"tools": [{"name": "bad", "inputSchema": BROKEN[mode]}, TOOLS[0]]}}
        case "tools/list":
            end = int(params.get("cursor", 0)) + 5
            more = {"nextCursor": str(end)} if end < len(TOOLS) else {}
            return {"result": {"tools": TOOLS[end - 5 : end]} | more}
        case "tools/call":
            return run_tool(params, send)
    return {"error": {"code": -32601, "message": "no such method"}}


def run_tool(params, send):
    arguments = params.get("arguments", {})
    match params["name"]:
        case "notify":
            send({"method": "notifications/tools/list_changed"})
        case "echo":
            return text(arguments["text"])
        case "reply" if "raw" in arguments:
            id = json.dumps(params["_meta"]["progressToken"])
            return print(f'Hello\n{{"jsonrpc":"2.0","id":{id},{arguments["raw"]}}}', flush=True)
        case "reply" if "size" in arguments:
            return text("x" * arguments["size"])
        case "reply":
            return {"result": {"content": []} | arguments}
        case "refuse":
            return {"error": {"code": -32602, "message": arguments["text"]}}
        case "env":
            return {"result": {"content": [], "structuredContent": dict(os.environ)}}
        case "wait":
            progress = {"progressToken": params["_meta"]["progressToken"], "progress": 1}
            return send({"method": "notifications/progress", "params": progress | {"total": 2}})
        case "slow":  # and deaf meanwhile
            for step in range(arguments["steps"]):
                time.sleep(arguments["seconds"])
                progress = {"progressToken": params["_meta"]["progressToken"], "progress": step}
                send({"method": "notifications/progress", "params": progress})
        case "die":
            if arguments:  # leaves a process that holds our pipes
                subprocess.Popen(["sleep", "20"], **arguments)
            os._exit(1)
    return text(f"{params['name']} {json.dumps(arguments)}")


def main(log_path, mode=""):
    def send(message):
        print(json.dumps({"jsonrpc": "2.0"} | message), flush=True)

    with open(log_path, "a", buffering=1) as log:
        print(json.dumps({"pid": os.getpid()}), file=log)
        if mode == "dead" or os.path.exists(log_path + ".broken"):
            return
        for line in sys.stdin:
            log.write(line)
            message = json.loads(line)
            if "id" in message and mode != "mute" and (answer := respond(message, mode, send)):
                send(answer | {"id": message["id"]})
            if message.get("params", {}).get("name") == "last_words":
                return
    if mode == "stubborn":
        time.sleep(60)


if __name__ == "__main__":
    main(*sys.argv[1:])
