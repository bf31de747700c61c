// A Tinker server with no model, for failure injection and load tests. It imitates SkyRL, which recognises only resent
// passes and steps, or with `hosted` the current SDK, against which test/integration/tinker.test.ts checks it.
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { buffer } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { BinaryReader, BinaryWriter, WireType } from "@bufbuild/protobuf/wire";
import { createSync } from "tar";

/** `[field number, value]`, where a value is an integer, a string, a typed array or a message. */
export function encodeMessage(fields) {
  const writer = new BinaryWriter();
  for (const [number, value] of fields) {
    if (typeof value === "number") writer.tag(number, WireType.Varint).uint32(value);
    else if (typeof value === "string") writer.tag(number, WireType.LengthDelimited).string(value);
    else {
      const view = Array.isArray(value) ? encodeMessage(value) : value;
      writer.tag(number, WireType.LengthDelimited).bytes(new Uint8Array(view.buffer, view.byteOffset, view.byteLength));
    }
  }
  return writer.finish();
}

function decodeFields(bytes) {
  const reader = new BinaryReader(bytes);
  const fields = {};
  while (reader.pos < reader.len) {
    const [number, type] = reader.tag();
    fields[number] ??= [];
    fields[number].push(type === WireType.Varint ? reader.uint32() : reader.bytes());
  }
  return fields;
}

export function decodePassRequest(bytes) {
  const decodeString = (value) => Buffer.from(value).toString();
  const readFirstField = (value) => new Uint8Array(decodeFields(value)[1][0]).buffer;
  const { 1: model, 2: seq, 3: data = [], 4: loss, 6: forwardOnly } = decodeFields(bytes);
  const decodeDatum = ({ 1: chunks, 2: inputs }) => {
    const datum = { tokens: new Int32Array(readFirstField(decodeFields(chunks[0])[1][0])) };
    for (const { 1: name, 2: tensor } of inputs.map(decodeFields))
      datum[decodeString(name[0])] = new (decodeFields(tensor[0])[3][0] === 2 ? BigInt64Array : Float32Array)(
        readFirstField(tensor[0]),
      );
    return datum;
  };
  return {
    model_id: decodeString(model[0]),
    seq_id: seq[0],
    loss: decodeString(loss[0]),
    forwardOnly: forwardOnly?.[0] === 1,
    data: data.map(decodeFields).map(decodeDatum),
  };
}

/** A tar of the files, by name. */
function createArchive(files) {
  const directory = mkdtempSync(join(tmpdir(), "dpwriter-"));
  for (const [name, bytes] of Object.entries(files)) writeFileSync(join(directory, name), bytes);
  createSync({ cwd: directory, file: join(directory, "tar") }, Object.keys(files));
  const archive = readFileSync(join(directory, "tar"));
  rmSync(directory, { recursive: true });
  return archive;
}

/** The files of a rank-1 adapter for one module of layer 0. */
export function createAdapterFiles(module = "mlp.up_proj") {
  const createTensorEntry = (matrix, start) => [
    `base_model.model.model.layers.0.${module}.lora_${matrix}.weight`,
    { dtype: "F32", shape: [1, 1], data_offsets: [start, start + 4] },
  ];
  const header = JSON.stringify(Object.fromEntries([createTensorEntry("A", 0), createTensorEntry("B", 4)]));
  const length = Buffer.from(BigUint64Array.of(BigInt(header.length)).buffer);
  return {
    "adapter_config.json": Buffer.from(JSON.stringify({ peft_type: "LORA", r: 1, lora_alpha: 32 })),
    "adapter_model.safetensors": Buffer.concat([
      length,
      Buffer.from(header),
      Buffer.from(Float32Array.of(2, 3).buffer),
    ]),
  };
}

/** The segment before the name in the id of a checkpoint, by the route that saves it. */
const CHECKPOINT_TYPES = {
  save_weights: "weights",
  save_weights_for_sampler: "sampler_weights",
  save_weights_external: "external_weights",
};
const JWT_CLAIMS = Buffer.from(JSON.stringify({ iat: 4e9, exp: 4e9 + 600 })).toString("base64url");

const createErrorResponse = (status, detail) => ({ status, body: { detail } });

/**
 * `write(request)` returns one sample's tokens, and `delay(path, request)` the milliseconds until a result.
 * `intercept(call, handle)` may override the response, with `{ status, body }` or with "drop".
 * `files` is what an export contains. `states` has the step count of each training state, by path, and `checkpointPaths`
 * every stored checkpoint.
 */
export async function startSimulator({ model, write = () => [1, 2], delay = () => 0, ...options }) {
  const { hosted = false, files = createAdapterFiles() } = options;
  const models = new Map();
  const futures = new Map();
  const states = new Map();
  const checkpointPaths = new Set();
  const completions = [];
  let count = 0;

  function createFuture(path, request, result) {
    futures.set(`${++count}`, { result, readyTime: performance.now() + delay(path, request) });
    const submission = { request_id: `${count}` };
    if (path === "asample") {
      completions.push({ state: "finished", ...submission });
      submission.sample_sequence_ids = Array.from({ length: request.num_samples }, (_, index) => `${count}:${index}`);
    }
    return { body: submission };
  }

  function encodePassResult({ data }, { steps }) {
    const offsets = [0];
    for (const { tokens } of data) offsets.push(offsets.at(-1) + tokens.byteLength);
    const values = new Float32Array(offsets.at(-1) / 4).fill(-1 / (1 + steps));
    const batch = [
      [1, values],
      [2, BigInt64Array.from(offsets, BigInt)],
      [3, 1],
    ];
    const names = options.jax ? ["logprobs", "elementwise_loss"] : ["logprobs"];
    return encodeMessage([
      [
        2,
        [
          ...names.map((name) => [
            2,
            [
              [1, name],
              [2, batch],
            ],
          ]),
          [3, data.length],
        ],
      ],
    ]);
  }

  function encodeSamples(request) {
    const limit = request.sampling_params.max_tokens;
    const createSample = () => {
      const tokens = Int32Array.from(write(request));
      const truncatedTokens = tokens.subarray(0, limit);
      return [
        1,
        [
          [1, Number(tokens.length > limit)],
          [2, truncatedTokens],
          [3, new Float32Array(truncatedTokens.length).fill(-1.5)],
        ],
      ];
    };
    return encodeMessage(Array.from({ length: request.num_samples }, createSample));
  }

  function handleModelRequest(path, request) {
    const { model_id: id, seq_id: seq } = request;
    const state = models.get(id);
    if (!state) return createErrorResponse(404, "Model not found");
    if (path === "unload_model") return models.delete(id) && createFuture(path, request, {});
    if (path === "load_weights") {
      if (seq <= state.seq) return createErrorResponse(400, `LoadWeights is not permitted with seq_id ${seq}`);
      if (!states.has(request.path)) return createErrorResponse(404, `Checkpoint not found: ${request.path}`);
    }
    const type = CHECKPOINT_TYPES[path];
    const name = `tinker://${id}/${type}/${request.path ?? `ss${request.sampling_session_seq_id}_seq${seq}`}`;
    if (!hosted && checkpointPaths.has(name)) return createErrorResponse(409, "Checkpoint already exists");
    if (state.submissions[seq]) return state.submissions[seq];
    if (seq !== ++state.seq) return createErrorResponse(422, `seq_id ${seq} is out of order`);
    if (type && (request.path || options.jax)) checkpointPaths.add(name);
    const results = {
      load_weights: () => Object.assign(state, { steps: states.get(request.path) }) && {},
      forward_backward: () => encodePassResult(request, state),
      optim_step: () => ++state.steps && { metrics: { "skyrl.ai/grad_norm": 1 } },
      save_weights: () => states.set(name, state.steps) && { path: name },
      save_weights_for_sampler: () => ({ path: name, sampling_session_id: id }),
      save_weights_external: () => ({ path: name }),
    };
    state.submissions[seq] = createFuture(path, request, results[path]());
    return state.submissions[seq];
  }

  function createModel(request, steps) {
    const id = hosted ? `${request.session_id}:train:${request.model_seq_id}` : `model_${++count}`;
    if (!models.has(id)) models.set(id, { seq: 0, steps, submissions: [] });
    return id;
  }

  /** Returns undefined for a route that is the same on SkyRL. */
  function handleHosted({ path, request }) {
    if (path === "unload_model" || path.endsWith("/archive")) return createErrorResponse(404, "Not Found");
    if (path === "auth/token") return { body: { jwt: `header.${JWT_CLAIMS}.signature${++count}` } };
    if (path === "client/dynamic_config") return { body: {} };
    if (path === "get_info") return { body: { model_id: request.model_id, model_data: { model_name: model } } };
    if (path.startsWith("samplers/")) return { body: { sampler_id: path.split("/")[1], base_model: model } };
    if (path === "retrieve_futures") {
      return { body: { completions: completions.slice(request.prev_cursor), cursor: completions.length } };
    }
    if (path === "load_weights") {
      if (!states.has(request.path)) return createErrorResponse(404, `Checkpoint not found: ${request.path}`);
      return createFuture(path, request, { model_id: createModel(request, states.get(request.path)) });
    }
    if (path.endsWith("/finish")) {
      for (const id of models.keys()) if (id.startsWith(`${path.split("/")[1]}:`)) models.delete(id);
      return { body: {} };
    }
    if (path.endsWith("/external_weights_urls")) {
      if (!checkpointPaths.has(getCheckpointPath(path))) return createErrorResponse(404, "Checkpoint not found");
      const urls = Object.keys(files).map((name) => [name, `${options.storageUrl ?? simulator.url}/files/${name}`]);
      return { body: { urls: Object.fromEntries(urls), expires: "2100-01-01T00:00:00Z" } };
    }
  }

  function getCheckpointPath(route) {
    const [, modelId, , type, name] = route.split("/");
    return `tinker://${modelId}/${type}/${name}`;
  }

  async function handle(call) {
    const { path, method, request } = call;
    const hostedReply = hosted && handleHosted(call);
    if (hostedReply) return hostedReply;
    if (path === "client/config") return { body: options.config ?? {} };
    if (path === "create_session") return { body: { session_id: `session_${++count}` } };
    if (path === "get_server_capabilities") return { body: { supported_models: [{ model_name: model }] } };
    if (path === "session_heartbeat") return { body: {} };
    if (method === "DELETE") {
      states.delete(getCheckpointPath(path));
      return checkpointPaths.delete(getCheckpointPath(path))
        ? { body: {} }
        : createErrorResponse(404, "Checkpoint not found");
    }
    if (path.endsWith("/archive")) return { status: 302, headers: { location: "download" }, body: {} };
    if (path === "download") return { body: createArchive(files) };
    if (path.startsWith("/files/")) return { body: files[path.slice("/files/".length)] };
    if (path === "create_model") return createFuture(path, request, { model_id: createModel(request, 0) });
    if (path === "asample") {
      if (!models.has(request.sampling_session_id)) return createErrorResponse(404, "Sampling session not found");
      return createFuture(path, request, encodeSamples(request));
    }
    if (path !== "retrieve_future") return handleModelRequest(path, request);
    const future = futures.get(request.request_id);
    if (!future) return createErrorResponse(404, "Future not found");
    if (future.readyTime > performance.now()) await sleep(future.readyTime - performance.now(), null, { ref: false });
    return { body: future.result };
  }

  const simulator = { models, states, checkpointPaths, calls: [], intercept: (_call, handle) => handle() };
  const server = createServer({ keepAliveTimeout: 75_000 }, async (incoming, response) => {
    const { method, headers, url } = incoming;
    const bytes = await buffer(incoming).catch(() => undefined);
    if (!bytes) return;
    const isBinary = headers["content-type"] === "application/x-protobuf";
    const request = isBinary ? decodePassRequest(bytes) : JSON.parse(bytes.toString() || "{}");
    const call = { path: url.replace("/api/v1/", ""), method, headers, request, bytes };
    if (options.record !== false) simulator.calls.push(call);
    const reply = await simulator.intercept(call, () => handle(call));
    call.reply = reply;
    if (reply === "drop") return response.destroy();
    const isRaw = reply.body instanceof Uint8Array;
    response.writeHead(reply.status ?? 200, {
      "content-type": `application/${isRaw ? "x-protobuf" : "json"}`,
      ...reply.headers,
    });
    response.end(isRaw ? reply.body : JSON.stringify(reply.body));
  });
  await once(server.listen({ port: options.port ?? 0, host: "127.0.0.1", backlog: 4096 }), "listening");
  return Object.assign(simulator, {
    url: `http://127.0.0.1:${server.address().port}`,
    /** Discards all state except checkpoints. */
    restart() {
      for (const store of [models, futures]) store.clear();
    },
    close() {
      server.close();
      server.closeAllConnections();
    },
  });
}
