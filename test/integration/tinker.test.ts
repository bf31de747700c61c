// The hosted profile and the simulator, against the tinker SDK. Every request goes to the simulator on 127.0.0.1.
import { execFile } from "node:child_process";
import { join } from "node:path";
import { promisify } from "node:util";
import { afterEach, expect, test, vi } from "vitest";
import { PROFILES } from "../../src/engine/tinker/profiles.ts";
import { SEQUENCES, saveToTemporaryDirectory, trainOneStep } from "../engine/conformance.ts";
import { REQUEST, setUpEngine, spec } from "../engine/tinker/helpers.ts";

const OPTIONS = { hosted: true, config: { pjwt_auth_enabled: true, sample_use_retrieve_futures: true } };

afterEach(() => {
  vi.unstubAllEnvs();
});

async function runOracle(args, input = "") {
  const python = process.env.DPWRITER_TEST_PYTHON;
  if (!python) throw new Error("Set DPWRITER_TEST_PYTHON to a Python with tinker");
  const env = { ...process.env, TINKER_TELEMETRY: "0", NO_PROXY: "127.0.0.1" };
  const result = promisify(execFile)(python, [join(import.meta.dirname, "tinker_oracle.py"), ...args], { env });
  result.child.stdin.end(input);
  return (await result).stdout;
}

/** Uses every route of the hosted profile. */
async function recordEngine() {
  vi.stubEnv("TEST_KEY", "tml-test");
  const { server, engine } = await setUpEngine(OPTIONS, { apiKeyEnv: "TEST_KEY" });
  const policy = await engine.openPolicy(spec);
  await trainOneStep(policy);
  const samples = [
    ...(await policy.sample([{ ...REQUEST, seeds: [1, 2] }])),
    ...(await policy.sample([{ ...REQUEST, maxTokens: 1, stopTexts: ["</goal>"], topK: 5, topP: 0.9 }])),
  ];
  const checkpoint = await saveToTemporaryDirectory(policy);
  await policy.close();
  const resumed = await engine.openPolicy({ ...spec, checkpoint, resume: true });
  const logprobs = await resumed.logprobs(SEQUENCES);
  await policy.deleteRemoteState(checkpoint);
  await engine.close();
  return { calls: server.calls.filter(({ path }) => !path.startsWith("/files/")), samples, logprobs };
}

async function validateCalls(calls) {
  const exchanges = calls.map(({ method, path, bytes, reply: { body } }) => ({
    method,
    path,
    request: bytes.toString("base64"),
    reply: Buffer.from(body instanceof Uint8Array ? body : JSON.stringify(body)).toString("base64"),
  }));
  return JSON.parse(await runOracle(["validate"], JSON.stringify(exchanges)));
}

test("every request and reply has the SDK's type, and the SDK decodes the same values", async () => {
  const { calls, samples, logprobs } = await recordEngine();
  expect(calls.filter(({ reply }) => reply.status)).toEqual([]);
  const { version, results } = await validateCalls(calls);
  expect(version).toBe(PROFILES.hosted.sdkVersion);
  expect(results.asample).toEqual(samples);
  const expected = SEQUENCES.map(({ trained }, i) =>
    trained.map((position) => results.forward_backward.at(-1)[i][position - 1]),
  );
  expect(logprobs.map((values) => [...values])).toEqual(expected);
});

test("the oracle rejects SkyRL's form of load_weights", async () => {
  const { server, engine } = await setUpEngine();
  await engine.openPolicy({ ...spec, checkpoint: await saveToTemporaryDirectory(await engine.openPolicy(spec)) });
  await expect(validateCalls(server.calls.filter(({ path }) => path === "load_weights"))).rejects.toThrow(
    "validation errors for LoadWeightsRequest",
  );
});

test("the SDK's own client runs on the simulator, with our routes, model ids and sequence numbers", async () => {
  const { server } = await setUpEngine(OPTIONS);
  await runOracle(["drive", server.url, spec.name]);
  expect(server.calls.filter(({ reply }) => reply?.status)).toEqual([]);
  const { calls } = await recordEngine();

  const listRoutes = (recorded) => {
    const routes = recorded.map(({ method, path }) => `${method} ${path}`);
    return new Set(
      routes.map((route) => route.replace(/session_\d+/, "SESSION").replace(/(?<=weights\/)[^/]+/, "NAME")),
    );
  };
  // The SDK sends its first heartbeat after ten seconds.
  expect(
    [...listRoutes(calls).difference(listRoutes(server.calls))].filter((route) => !/heartbeat/.test(route)),
  ).toEqual([]);

  const findRequest = (recorded, pattern) => recorded.findLast(({ path }) => pattern.test(path)).request;
  expect(findRequest(calls, /finish$/)).toEqual(findRequest(server.calls, /finish$/));
  for (const recorded of [calls, server.calls]) {
    const { session_id: sessionId } = findRequest(recorded, /^load_weights$/);
    const firstAfterLoad = recorded.find(
      ({ request }) => request.model_id === `${sessionId}:train:1` && request.seq_id,
    );
    expect(firstAfterLoad.request.seq_id).toBe(1);
  }
});
