// Failure handling and server profiles, on a simulated server. test/cluster uses a real one.

import { readFile } from "node:fs/promises";
import { join } from "node:path";
import * as fc from "fast-check";
import { afterEach, describe, expect, onTestFinished, test, vi } from "vitest";
import { listIgnoredSettings } from "../../../src/engine/tinker/profiles.ts";
import { decodePass, encodePass } from "../../../src/engine/tinker/wire.ts";
import { checkConfig } from "../../../src/pipeline/config/check.ts";
import { run } from "../../../src/pipeline/run.ts";
import { ModelRegistry } from "../../../src/registry/model-registry.ts";
import { InputError } from "../../../src/util/errors.ts";
import { range } from "../../../src/util/numbers.ts";
import { expectError } from "../../expect-error.ts";
import { writeTinyModel } from "../../tiny-model.ts";
import { createTinyConfig } from "../../tiny-task.ts";
import { getMaxDifference, SEQUENCES, STEP, saveToTemporaryDirectory, trainOneStep } from "../conformance.ts";
import { REQUEST, setUpEngine, spec } from "./helpers.ts";
import { decodePassRequest, encodeMessage } from "./simulator.js";

afterEach(() => {
  vi.useRealTimers();
  vi.unstubAllEnvs();
});

test("a pass round-trips through its protobuf encoding", async () => {
  const tokens = fc.array(fc.nat(2 ** 31 - 1), { minLength: 2, maxLength: 200 });
  const property = fc.property(fc.array(tokens, { maxLength: 4 }), fc.nat(), (rows, sequenceId) => {
    const data = rows.map((tokens) => ({ tokens, inputs: { weights: Float32Array.from(tokens.slice(1)) } }));
    const decoded = decodePassRequest(encodePass("m", sequenceId, { loss: "cross_entropy", forwardOnly: true, data }));
    expect(decoded).toMatchObject({ model_id: "m", seq_id: sequenceId, loss: "cross_entropy", forwardOnly: true });
    expect(decoded.data).toEqual(
      data.map(({ tokens, inputs }) => ({
        tokens: Int32Array.from(tokens.slice(0, -1)),
        target_tokens: BigInt64Array.from(tokens.slice(1), BigInt),
        ...inputs,
      })),
    );
  });
  await fc.assert(property, { seed: 1, numRuns: 30 });
});

test("bfloat16 log-probabilities are widened", () => {
  const batch = [
    [1, Uint16Array.of(0xbf80, 0xc020, 0xbe80)],
    [2, BigInt64Array.of(0n, 4n, 6n)],
    [3, 4],
  ];
  const entry = [
    [1, "logprobs"],
    [2, batch],
  ];
  expect(decodePass(encodeMessage([[2, [[2, entry]]]])).logprobs).toEqual([
    Float32Array.of(-1, -2.5),
    Float32Array.of(-0.25),
  ]);
});

test("a server that sums gets minus the gradient over the divisor, in requests within its limits", async () => {
  const { engine, getCalls } = await setUpEngine({ config: { fwdbwd_max_chunk_len: 1 } });
  const policy = await engine.openPolicy(spec);
  await policy.backward(SEQUENCES, (sequence) => sequence + 1);
  await policy.step({ ...STEP, divisor: 4 });
  const passes = getCalls("forward_backward").filter(({ request }) => !request.forwardOnly);
  expect(passes.map(({ request }) => request.data.map(({ advantages }) => [...advantages].map((a) => a + 0)))).toEqual(
    SEQUENCES.map(({ tokens, trained }, i) => [
      range(tokens.length - 1, 1).map((position) => (trained.includes(position) ? -(i + 1) / 4 : 0)),
    ]),
  );
});

describe("failures", () => {
  test.each(["drop", { status: 503, body: {} }, { status: 429, body: {} }])(
    "each step is applied once when every first reply is %j",
    async (failedResponse) => {
      const { server, engine, getCalls } = await setUpEngine();
      const policy = await engine.openPolicy(spec);
      const seenKeys = new Set();
      server.intercept = async ({ path, headers }, handle) => {
        // The request is executed and only its response is lost. Each kind of save fails once.
        const reply = await handle();
        const key = /^save|^download/.test(path) ? path : headers["x-idempotency-key"];
        if (seenKeys.has(key)) return reply;
        seenKeys.add(key);
        return failedResponse;
      };
      for (const _ of range(3)) {
        await policy.sample([REQUEST]);
        await trainOneStep(policy);
      }
      await saveToTemporaryDirectory(policy);
      expect(getCalls("optim_step")).toHaveLength(6);
      expect([...server.states.values()]).toEqual([3]);
      expect(server.checkpointPaths.size).toBe(1);
    },
  );

  test("a pass that fails is never followed by its step", async () => {
    const { server, engine, getCalls } = await setUpEngine();
    const policy = await engine.openPolicy(spec);
    await policy.backward(SEQUENCES, () => 1);
    server.intercept = ({ path }, handle) =>
      path === "retrieve_future" ? { body: { error: "out of memory" } } : handle();
    await expect(policy.step(STEP)).rejects.toThrow("out of memory");
    expect(getCalls("optim_step")).toEqual([]);
  });

  test("a pending result is polled again", async () => {
    const { server, engine } = await setUpEngine();
    const pendingResponses = [{ status: 408, body: {} }, { body: { type: "try_again" } }];
    server.intercept = ({ path }, handle) => (path === "retrieve_future" && pendingResponses.pop()) || handle();
    await engine.openPolicy(spec);
    expect(pendingResponses).toEqual([]);
  });

  test("a run resumes from its last checkpoint after a server restart, a limited number of times", async () => {
    const base = await createTinyConfig({
      rl: undefined,
      sft: { steps: 5, saveEvery: 2 },
      limits: { responseTokens: 512 },
    });
    const { server, tinker, getCalls } = await setUpEngine({ model: base.model });
    let shouldRestart = (call) =>
      getCalls("optim_step").indexOf(call) === 3 || getCalls("save_weights").indexOf(call) === 2;
    server.intercept = (call, handle) => {
      if (shouldRestart(call)) server.restart();
      return handle();
    };
    const config = { ...base, engine: "tinker", tinker };
    await run({ config });
    expect([...server.states.values()]).toEqual([2, 4, 5]);
    const metrics = await readFile(join(config.output, "sft/metrics.jsonl"), "utf8");
    expect(metrics.match(/(?<="step":)\d+/g)).toEqual(["1", "2", "3", "4", "5"]);

    shouldRestart = ({ path }) => path === "optim_step";
    await expectError(run({ config: { ...config, output: `${config.output}2` } }), "ERR_REMOTE_STATE_LOST");
  });

  test("a checkpoint that the server has lost is named, and its model is freed", async () => {
    const { server, engine } = await setUpEngine();
    const checkpoint = await saveToTemporaryDirectory(await engine.openPolicy(spec));
    server.states.clear();
    await expectError(engine.openPolicy({ ...spec, checkpoint }), "ERR_SERVER_SETUP", checkpoint);
    expect(server.models.size).toBe(1);
  });
});

test("a slow sample blocks neither other samples nor heartbeats, and can be aborted", async () => {
  vi.useFakeTimers({ toFake: ["setInterval", "clearInterval"] });
  const delay = (_path, request) => (request.prompt?.chunks[0].tokens[0] === 9 ? 60_000 : 0);
  const { engine, getCalls } = await setUpEngine({ delay }, { concurrency: 2 });
  const policy = await engine.openPolicy(spec);
  const controller = new AbortController();
  const expectSlowSampleAborted = () =>
    expect(policy.sample([{ ...REQUEST, prefix: [9] }], controller.signal)).rejects.toThrow("aborted");
  const waiting = [expectSlowSampleAborted()];
  expect(await policy.sample([REQUEST])).toEqual([[{ tokens: [1, 2], logprobs: [-1.5, -1.5], stop: "stop" }]]);
  waiting.push(expectSlowSampleAborted(), expectSlowSampleAborted());
  await vi.waitUntil(() => getCalls("asample").length === 3);
  const heartbeatCount = getCalls("session_heartbeat").length;
  vi.advanceTimersByTime(10_000);
  await vi.waitUntil(() => getCalls("session_heartbeat").length > heartbeatCount);
  expect(getCalls("asample")).toHaveLength(3);
  controller.abort(new Error("aborted"));
  await Promise.all(waiting);
});

test.each([
  ["client/config", { status: 404, body: { detail: "Not Found" } }],
  ["forward_backward", { status: 422, body: { detail: "Input should be a valid dictionary" } }],
  ["forward_backward", { body: { id: 1 } }],
])("a server with another protocol is rejected at %s", async (route, reply) => {
  const { server, engine } = await setUpEngine();
  server.intercept = ({ path }, handle) => (path === route ? reply : handle());
  await expectError(engine.openPolicy(spec), "ERR_SERVER_SETUP", "Tinker protocol", "0.25.0");
  expect(server.models.size).toBe(0);
});

describe("full weights", () => {
  const full = { ...spec, tuning: { mode: "full" } } as const;

  test("are exported as a checkpoint that the local engine reads", async () => {
    const tuned = await writeTinyModel({ seed: 5, paddingRowCount: 3 });
    const files = { "model.safetensors": await readFile(join(tuned, "model.safetensors")) };
    const { engine, getCalls } = await setUpEngine({ files });
    const checkpoint = await saveToTemporaryDirectory(await engine.openPolicy(full));
    expect(getCalls("create_model")[0].request.lora_config.rank).toBe(0);
    const registry = new ModelRegistry({ local: { device: "cpu", threads: 1 } });
    onTestFinished(() => registry.close());
    const local = await registry.getLocalEngine();
    const computeLogprobs = async (files) => (await local.openSampler({ ...spec, ...files })).logprobs(SEQUENCES);
    expect(
      getMaxDifference(await computeLogprobs({ checkpoint }), await computeLogprobs({ directory: tuned })),
    ).toBeLessThan(1e-6);
  });

  test("take their reference from a vLLM, which must serve the starting model", async () => {
    const vllm = (await setUpEngine()).server;
    const { engine, server } = await setUpEngine({}, { reference: { url: vllm.url } });
    let offset = -1;
    vllm.intercept = ({ request }) => {
      const entries = request.prompt.map((id, position) =>
        position ? { [id]: { logprob: offset - position / 64 } } : null,
      );
      return { body: { choices: [{ prompt_logprobs: entries }] } };
    };
    const policy = await engine.openPolicy({ ...full, reference: {} });
    const expected = SEQUENCES.map(({ trained }) => trained.map((position) => -1 - position / 64));
    expect(getMaxDifference(await policy.logprobs(SEQUENCES, { under: "reference" }), expected)).toBe(0);
    expect(server.models.size).toBe(1);
    offset = -3;
    await expectError(engine.openPolicy({ ...full, reference: {} }), "ERR_INVALID_SETTING", "tinker.reference");
  });
});

describe("settings", () => {
  const createConfig = (server: string, overrides: object) =>
    checkConfig({
      model: "m",
      output: "o",
      engine: "tinker",
      tinker: { url: "http://127.0.0.1:1", server },
      rl: { prompts: "p" },
      ...overrides,
    });

  test.each([
    ["hosted", { tinker: undefined }, "needs tinker.url"],
    ["skyrl-jax", { tuning: { mode: "full" } }, "adapters only"],
    ["skyrl-jax", { tuning: { alpha: 16 } }, "tuning.alpha"],
    ["skyrl-jax", { tuning: { targets: ["q_proj"] } }, "tuning.targets"],
    ["hosted", { rl: { prompts: "p", temperature: 0.7 } }, "rl.temperature"],
    ["skyrl-fsdp", {}, "set tinker.reference"],
    ["skyrl-megatron", { tuning: { mode: "full" } }, "set tinker.reference"],
  ])("%s rejects %j", (server, overrides, message) => {
    expect(() => createConfig(server, overrides)).toThrow(InputError);
    expect(() => createConfig(server, overrides)).toThrow(message);
  });

  test.each([
    ["hosted", {}, []],
    ["hosted", { tokenLearningRate: 1 }, ["rl.tokenLearningRate"]],
    ["skyrl-jax", {}, ["rl.weightDecay", "rl.clipNorm"]],
    ["skyrl-jax", { weightDecay: 0, clipNorm: 0 }, []],
    ["skyrl-megatron", { clipNorm: 0 }, ["rl.betas", "rl.weightDecay", "rl.clipNorm"]],
  ])("%s reports what it ignores of %j", (server, rl, paths) => {
    const config = createConfig(server, { rl: { prompts: "p", ...rl } });
    expect(listIgnoredSettings(config.tinker, config).map((message) => message.match(/rl\.\w+/)[0])).toEqual(paths);
  });
});
