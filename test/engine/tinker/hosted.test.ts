// The hosted service's statuses and credentials, on the simulator.

import { join } from "node:path";
import { afterEach, describe, expect, test, vi } from "vitest";
import { openSafetensors } from "../../../src/model/safetensors/tensors.ts";
import { expectError } from "../../expect-error.ts";
import { SEQUENCES, saveToTemporaryDirectory, trainOneStep } from "../conformance.ts";
import { REQUEST, setUpEngine, spec } from "./helpers.ts";

afterEach(() => {
  vi.unstubAllEnvs();
});

/** Answers the next `count` requests to `route` with `status`, without handling them. */
function failRequests(server, route, status, count) {
  let remainingCount = count;
  server.intercept = ({ path }, handle) =>
    path === route && remainingCount-- > 0 ? { status, body: { detail: "simulated failure" } } : handle();
}

test("a checkpoint holds the exported adapter, and a resume continues from its state", async () => {
  const { server, engine } = await setUpEngine({ hosted: true });
  const policy = await engine.openPolicy(spec);
  await trainOneStep(policy);
  const checkpoint = await saveToTemporaryDirectory(policy);
  const weights = await openSafetensors(join(checkpoint, "weights.safetensors"));
  expect([...(await weights.readFloat32("model.layers.0.mlp.up_proj.lora_B"))]).toEqual([3]);
  await weights.close();

  const resumed = await engine.openPolicy({ ...spec, checkpoint, resume: true });
  // The simulator's log-probability is -1 / (1 + step count).
  expect((await resumed.logprobs(SEQUENCES))[0][0]).toBe(-0.5);
  await engine.close();
  expect(server.models.size).toBe(0);
});

describe("statuses", () => {
  test("a poll is retried three times after HTTP 400", async () => {
    const { server, engine } = await setUpEngine({ hosted: true });
    const policy = await engine.openPolicy(spec);
    failRequests(server, "retrieve_future", 400, 3);
    expect(await policy.sample([REQUEST])).toHaveLength(1);
    failRequests(server, "retrieve_future", 400, 4);
    await expect(policy.sample([REQUEST])).rejects.toThrow("simulated failure");
  });

  test.each([
    [402, 40],
    [409, 2],
  ])("a step is resent with its seq_id after HTTP %i", async (status, count) => {
    const { server, engine, getCalls } = await setUpEngine({ hosted: true });
    const onProgress = vi.fn();
    const policy = await engine.openPolicy({ ...spec, onProgress });
    failRequests(server, "optim_step", status, count);
    await trainOneStep(policy);
    expect(getCalls("optim_step").map(({ request }) => request.seq_id)).toEqual(Array(count + 1).fill(4));
    expect(onProgress).toHaveBeenCalledTimes(status === 402 ? 1 : 0);
  });

  test("a billing pause ends at the server's limit", async () => {
    const config = { billing_exception_max_pause_duration_sec: 0.05 };
    const { server, engine } = await setUpEngine({ hosted: true, config });
    const policy = await engine.openPolicy(spec);
    failRequests(server, "optim_step", 402, Number.POSITIVE_INFINITY);
    await expectError(trainOneStep(policy), "ERR_SERVER_SETUP", "402", "optim_step");
  });

  test("an abort ends a billing pause within a step, which fails so that its weights are not saved", async () => {
    const { server, engine } = await setUpEngine({ hosted: true }, { backoffSeconds: 60 });
    const controller = new AbortController();
    const policy = await engine.openPolicy({
      ...spec,
      signal: controller.signal,
      onProgress: () => controller.abort(),
    });
    failRequests(server, "optim_step", 402, Number.POSITIVE_INFINITY);
    await expectError(trainOneStep(policy), "ERR_SERVER_SETUP", "402");
  });

  test("after HTTP 410, a sample is requested again and a training request loses the weights", async () => {
    const { server, engine, getCalls } = await setUpEngine({ hosted: true });
    const policy = await engine.openPolicy(spec);
    const expected = await policy.sample([REQUEST]);
    failRequests(server, "retrieve_future", 410, 1);
    expect(await policy.sample([REQUEST])).toEqual(expected);
    expect(getCalls("asample").map(({ request }) => request.seq_id)).toEqual([0, 1, 2]);
    failRequests(server, "retrieve_future", 410, 1);
    await expectError(trainOneStep(policy), "ERR_REMOTE_STATE_LOST", "simulated failure");
  });
});

test("completion events are acknowledged periodically, and before the weights change", async () => {
  const { engine, getCalls } = await setUpEngine({ hosted: true, config: { sample_use_retrieve_futures: true } });
  const policy = await engine.openPolicy(spec);
  const getCursor = () => getCalls("retrieve_futures").at(-1)?.request.prev_cursor;
  await policy.sample([REQUEST, REQUEST]);
  await vi.waitUntil(() => getCursor() === 2, { timeout: 30_000 });
  await policy.sample([REQUEST]);
  await trainOneStep(policy);
  expect(getCursor()).toBe(3);
  const retrievedIds = getCalls("retrieve_futures").flatMap(({ request }) => request.retrieved_request_ids);
  expect(retrievedIds.sort()).toEqual(
    getCalls("asample")
      .map(({ reply }) => reply.body.request_id)
      .sort(),
  );
});

describe("the key", () => {
  const getKeys = (calls) => calls.map(({ headers }) => headers["x-api-key"]);
  function setUpWithKey(options = {}) {
    vi.stubEnv("TEST_KEY", "tml-secret");
    return setUpEngine({ hosted: true, config: { pjwt_auth_enabled: true }, ...options }, { apiKeyEnv: "TEST_KEY" });
  }

  test("is exchanged for a token, which is replaced once rejected, and neither appears in a message", async () => {
    const { server, engine, getCalls } = await setUpWithKey();
    const policy = await engine.openPolicy(spec);
    const getTokens = () => getCalls("auth/token").map(({ reply }) => reply.body.jwt);
    const rejection = { status: 401, headers: { "www-authenticate": 'Bearer error="invalid_token"' }, body: {} };
    server.intercept = ({ path, headers }, handle) =>
      path === "optim_step" && headers["x-api-key"] === getTokens()[0] ? rejection : handle();
    await trainOneStep(policy);
    expect(getKeys(getCalls("auth/token"))).toEqual(["tml-secret", "tml-secret"]);
    expect(getKeys(getCalls("optim_step"))).toEqual(getTokens());

    server.intercept = () => ({ status: 401, body: { detail: `bad: tml-secret ${getTokens()[1]}` } });
    await expectError(trainOneStep(policy), "ERR_SERVER_SETUP", "bad: [key] [key]");
  });

  test("is not sent to a signed URL", async () => {
    const storage = (await setUpEngine()).server;
    const { engine } = await setUpWithKey({ storageUrl: storage.url });
    await saveToTemporaryDirectory(await engine.openPolicy(spec));
    expect(getKeys(storage.calls)).toEqual([undefined, undefined]);
  });

  test.each([true, false])("does not follow a download's redirect (hosted: %s)", async (hosted) => {
    const storage = (await setUpEngine()).server;
    vi.stubEnv("TEST_KEY", "tml-secret");
    const { server, engine } = await setUpEngine({ hosted }, { apiKeyEnv: "TEST_KEY" });
    server.intercept = ({ path }, handle) =>
      /^download|^\/files/.test(path)
        ? { status: 307, headers: { location: new URL(path, `${storage.url}/api/v1/`).href }, body: {} }
        : handle();
    await saveToTemporaryDirectory(await engine.openPolicy(spec));
    expect(new Set(getKeys(server.calls))).toEqual(new Set(["tml-secret"]));
    expect(new Set(getKeys(storage.calls))).toEqual(new Set([undefined]));
  });

  test("does not follow an API request's redirect", async () => {
    const other = (await setUpEngine()).server;
    const { server, engine } = await setUpWithKey();
    server.intercept = ({ path }) => ({ status: 307, headers: { location: `${other.url}/api/v1/${path}` }, body: {} });
    await expectError(engine.openPolicy(spec), "ERR_SERVER_SETUP", "HTTP 307");
    expect(other.calls).toEqual([]);
  });
});

test.each([
  ["loop", "redirected more than 5 times"],
  ["data:text/plain,weights", "not HTTP(S)"],
])("a download that is redirected to %s fails", async (location, message) => {
  const { server, engine } = await setUpEngine({ hosted: true });
  server.intercept = ({ path }, handle) =>
    path.startsWith("/files/") ? { status: 302, headers: { location }, body: {} } : handle();
  await expect(saveToTemporaryDirectory(await engine.openPolicy(spec))).rejects.toThrow(message);
});
