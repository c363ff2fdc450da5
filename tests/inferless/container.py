"""What the platform does with an upload, as far as its docs and its CLI's source tell. Runs in the unpacked folder.

Each mode reads stdin and prints JSON.
"""

import base64
import contextlib
import json
import os
import sys


def remote_run():
    """One pickled call, as the SDK sends it."""
    import dill

    call = dill.loads(base64.b64decode(sys.stdin.read()))
    model = call["instance"]
    model._is_deserialized = True
    _marked(model, "_is_loader")()
    return _marked(model, "_is_infer")(*call["args"], **call["kwargs"]).model_dump()


def cut_out():
    """The two classes and their tensors, by the CLI's own code. This needs the CLI's environment."""
    from inferless_cli.commands.run import helpers

    inputs, outputs, code, request_class, _ = helpers.extract_inferless_classes("app.py")
    tensors = {"inputs": helpers.input_to_tensor(inputs), "outputs": helpers.output_to_tensor(outputs)}
    return {"code": code, "request_class": request_class, **tensors}


def replica():
    """Start, answer the payloads, and stop. `infer` gets the cut-out copy of the request class, not app.py's own."""
    import app

    job, copies = json.load(sys.stdin), {}
    exec(job["code"], copies)
    batched = os.environ.get("IS_BATCHED_INPUT") == "True"  # which `inferless.config` sets
    shape = [1, 1] if batched else [1]
    requests = [copies[job["request_class"]](**_fields(body, job["inputs"], shape)) for body in job["payloads"]]

    model = app.InferlessPythonModel()
    model.initialize()
    if batched:
        size = int(os.environ["BATCH_SIZE"])
        batches = [requests[start : start + size] for start in range(0, len(requests), size)]
        responses = [response for batch in batches for response in model.infer(batch)]
    else:
        responses = [_caught(model.infer, request) for request in requests]
    model.finalize()
    names = [tensor["name"] for tensor in job["outputs"]]
    return [each if isinstance(each, dict) else {name: getattr(each, name) for name in names} for each in responses]


def _fields(payload, tensors, shape):
    declared = {tensor["name"]: tensor for tensor in tensors}
    fields = {item["name"]: item["data"][0] for item in payload["inputs"]}
    assert all(tensor.get("optional") or name in fields for name, tensor in declared.items()), "an input is missing"
    for item in payload["inputs"]:
        assert (item["datatype"], item["shape"]) == (declared[item["name"]]["datatype"], shape), item
    return fields


def _caught(infer, request):
    try:
        return infer(request)
    except Exception as error:
        return {"error": str(error)}


def _marked(model, mark):
    (name,) = [name for name, member in vars(type(model)).items() if getattr(member, mark, False)]
    return getattr(model, name)


if __name__ == "__main__":
    sys.path.insert(0, os.getcwd())
    with contextlib.redirect_stdout(sys.stderr):
        result = {"remote-run": remote_run, "cut-out": cut_out, "replica": replica}[sys.argv[1]]()
    json.dump(result, sys.stdout)
