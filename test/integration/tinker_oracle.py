"""Checks the Tinker client and simulator against the tinker SDK.

validate: reads recorded HTTP exchanges from stdin, parses each with the SDK's types, and prints the SDK's reading.
drive URL MODEL: trains, samples, saves and resumes on the simulator at URL, with the SDK's own client.
"""

import base64
import json
import re
import sys
import warnings

import numpy as np
import tinker
from pydantic import BaseModel
from tinker import types
from tinker.proto import tinker_public_pb2
from tinker.proto.request_conv import forward_backward_request_to_proto
from tinker.proto.response_conv import deserialize_proto_response
from tinker.types.auth_token_response import AuthTokenResponse
from tinker.types.futures_retrieve_request import FuturesRetrieveRequest
from tinker.types.futures_retrieve_response import FuturesRetrieveResponse
from tinker.types.session_heartbeat_request import SessionHeartbeatRequest
from tinker.types.session_heartbeat_response import SessionHeartbeatResponse

CHECKPOINT = r"training_runs/[^/]+/checkpoints/(external_)?weights/[^/]+"
# Method and route: the types of the request and of the reply. None means that the SDK has no type for it.
DIRECT_ROUTES = {
    "POST client/config": (types.ClientConfigRequest, types.ClientConfigResponse),
    "POST auth/token": (None, AuthTokenResponse),
    "POST create_session": (types.CreateSessionRequest, types.CreateSessionResponse),
    "POST session_heartbeat": (SessionHeartbeatRequest, SessionHeartbeatResponse),
    "POST retrieve_futures": (FuturesRetrieveRequest, FuturesRetrieveResponse),
    "POST sessions/[^/]+/finish": (None, None),
    "GET get_server_capabilities": (None, types.GetServerCapabilitiesResponse),
    f"GET {CHECKPOINT}/external_weights_urls": (None, types.ExternalWeightsUrlsResponse),
    f"DELETE {CHECKPOINT}": (None, None),
}
# Route: the types of the request and of its future's result.
FUTURE_ROUTES = {
    "create_model": (types.CreateModelRequest, types.CreateModelResponse),
    "load_weights": (types.LoadWeightsRequest, types.LoadWeightsResponse),
    "forward_backward": (types.ForwardBackwardRequest, types.ForwardBackwardOutput),
    "optim_step": (types.OptimStepRequest, types.OptimStepResponse),
    "save_weights": (types.SaveWeightsRequest, types.SaveWeightsResponse),
    "save_weights_for_sampler": (types.SaveWeightsForSamplerRequest, types.SaveWeightsForSamplerResponseInternal),
    "save_weights_external": (types.SaveWeightsExternalRequest, types.SaveWeightsExternalResponse),
    "asample": (types.SampleRequest, types.SampleResponse),
}


def parse_request(request_type: type | None, body: bytes) -> None:
    if request_type is types.ForwardBackwardRequest:
        parse_pass(body)
    elif request_type is not None:
        request_type.model_validate_json(body, strict=True, extra="forbid")


def parse_pass(body: bytes) -> None:
    """Rebuilds the request from the SDK's types, and requires that the SDK encodes it as the same message."""
    actual = tinker_public_pb2.ForwardBackwardRequest.FromString(body)
    data = []
    for datum in actual.data:
        tokens = np.frombuffer(datum.model_input[0].encoded_text.tokens, np.int32)
        inputs = {
            name: np.frombuffer(tensor.dense, np.int64 if name == "target_tokens" else np.float32).copy()
            for name, tensor in datum.loss_fn_inputs.items()
        }
        data.append(types.Datum(model_input=types.ModelInput.from_ints(tokens.tolist()), loss_fn_inputs=inputs))
    assert actual.loss_fn in types.LossFnType.__args__, actual.loss_fn
    pass_input = types.ForwardBackwardInput(data=data, loss_fn=actual.loss_fn)
    expected = forward_backward_request_to_proto(
        types.ForwardBackwardRequest(forward_backward_input=pass_input, model_id=actual.model_id, seq_id=actual.seq_id)
    )
    expected.forward_only = actual.forward_only
    assert actual == expected, f"expected {expected}, received {actual}"


def parse_reply(reply_type: type | None, body: bytes) -> object:
    """Returns the values of a protobuf result."""
    if reply_type is types.ForwardBackwardOutput:
        return [output["logprobs"].tolist() for output in deserialize_proto_response(body, reply_type).loss_fn_outputs]
    if reply_type is types.SampleResponse:
        sequences = deserialize_proto_response(body, reply_type).sequences
        return [{"tokens": each.tokens, "logprobs": each.logprobs, "stop": each.stop_reason} for each in sequences]
    if reply_type is not None:
        assert issubclass(reply_type, BaseModel)
        reply_type.model_validate_json(body, strict=True, extra="forbid")
    return None


def validate_exchanges(exchanges: list[dict[str, str]]) -> dict[str, object]:
    future_routes, results = {}, {}
    for exchange in exchanges:
        path, route = exchange["path"], f"{exchange['method']} {exchange['path']}"
        request, reply = base64.b64decode(exchange["request"]), base64.b64decode(exchange["reply"])
        if path in FUTURE_ROUTES:
            parse_request(FUTURE_ROUTES[path][0], request)
            future_routes[types.UntypedAPIFuture.model_validate_json(reply, extra="forbid").request_id] = path
        elif path == "retrieve_future":
            parse_request(types.FutureRetrieveRequest, request)
            origin = future_routes[json.loads(request)["request_id"]]
            results.setdefault(origin, []).append(parse_reply(FUTURE_ROUTES[origin][1], reply))
        else:
            matches = [pair for pattern, pair in DIRECT_ROUTES.items() if re.fullmatch(pattern, route)]
            assert matches, f"the SDK has no route {route}"
            parse_request(matches[0][0], request)
            parse_reply(matches[0][1], reply)
    return {"version": tinker.__version__, "results": results}


def drive_simulator(url: str, model: str) -> None:
    rest = tinker.RestClient(base_url=url, api_key="tml-test")
    rest.get_server_capabilities().result()
    with tinker.ServiceClient(base_url=url, api_key="tml-test") as service:
        trainer = service.create_lora_training_client(model, rank=16, seed=1, train_unembed=False).result()
        inputs = {"target_tokens": [6, 7], "logprobs": [-1.0, -1.0], "advantages": [1.0, 1.0]}
        datum = types.Datum(model_input=types.ModelInput.from_ints([5, 6]), loss_fn_inputs=inputs)
        trainer.forward_backward([datum], "importance_sampling").result()
        trainer.optim_step(types.AdamParams()).result()
        sampler = trainer.save_weights_and_get_sampling_client().result()
        sampler.sample(types.ModelInput.from_ints([5]), 1, types.SamplingParams(max_tokens=4)).result()
        state = trainer.save_state("state").result()
        export = trainer.save_weights_external("export", ttl_seconds=3600).result()
        rest.get_external_weights_urls(export.path).result()
        rest.delete_checkpoint_from_tinker_path(export.path).result()
        resumed = service.create_training_client_from_state_with_optimizer(state.path).result()
        resumed.forward_backward([datum], "importance_sampling").result()
        rest.delete_checkpoint_from_tinker_path(state.path).result()


if __name__ == "__main__":
    warnings.simplefilter("error", FutureWarning)
    if sys.argv[1] == "drive":
        drive_simulator(*sys.argv[2:])
    else:
        print(json.dumps(validate_exchanges(json.load(sys.stdin))))
