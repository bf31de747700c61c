// Whole runs on the simulator: which models start, which server states remain, and recovery.
import { cp, readdir, readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { describe, expect, onTestFinished, test } from "vitest";
import { readState } from "../../../src/engine/tinker/checkpoint.ts";
import { listCheckpoints } from "../../../src/model/checkpoint/metadata.ts";
import { dryRun } from "../../../src/pipeline/dry-run.ts";
import { run } from "../../../src/pipeline/run.ts";
import { InputError } from "../../../src/util/errors.ts";
import { createTemporaryDirectory, writeTinyModel } from "../../tiny-model.ts";
import { saveToTemporaryDirectory, trainOneStep } from "../conformance.ts";
import { REQUEST, setUpEngine, setUpRun, spec } from "./helpers.ts";
import { createAdapterFiles, startSimulator } from "./simulator.js";

async function editModelConfig(modelDirectory, fields) {
  const file = join(modelDirectory, "config.json");
  await writeFile(file, JSON.stringify({ ...JSON.parse(await readFile(file, "utf8")), ...fields }));
}

async function listStatePaths(outputDirectory) {
  const checkpoints = await listCheckpoints(join(outputDirectory, "sft"));
  return Promise.all(checkpoints.map(async (directory) => (await readState(directory)).path));
}

test.each([
  { model_type: "qwen3_5" },
  { model_type: "qwen3_moe" },
  { model_type: "gpt_oss" },
  { model_type: "phi3" },
  { quantization_config: { quant_method: "fp8" } },
])("a model with %j is rejected before any request, in a dry run too", async (fields) => {
  const model = await writeTinyModel();
  await editModelConfig(model, fields);
  const { server, config } = await setUpRun({}, { model });
  for (const start of [run, dryRun]) {
    await expect(start({ config })).rejects.toThrow(
      new RegExp(`${Object.keys(fields)[0]}.*not supported.*engine=tinker`),
    );
  }
  expect(server.calls).toEqual([]);
});

test("the architecture of a run that has a checkpoint is not checked", async () => {
  const model = await writeTinyModel();
  const { config } = await setUpRun({ model }, { model, limits: { promptTokens: 512, responseTokens: 2048 } });
  await run({ config });
  await editModelConfig(model, { model_type: "mistral" });
  await expect(dryRun({ config })).resolves.toMatchObject({ sft: { steps: 2 } });
});

describe.each([false, true])("hosted: %s", (hosted) => {
  test.each(["linear_attn.in_proj_q", "mlp.experts.w1"])(
    "an adapter with %s is rejected before training",
    async (module) => {
      const { server, config, getCalls } = await setUpRun({ hosted, files: createAdapterFiles(module) });
      const error = await run({ config }).catch((thrown) => thrown);
      expect(error).toBeInstanceOf(InputError);
      expect(error.message).toMatch(new RegExp(`^Training was not started.*${module}`));
      expect(getCalls("optim_step")).toEqual([]);
      expect([server.checkpointPaths.size, server.models.size]).toEqual([0, 0]);
      expect(await readdir(config.output)).not.toContain(".export-test");
    },
  );

  test("the server keeps the states of the run's checkpoints and no others, without a TTL", async () => {
    const sft = { steps: 5, saveEvery: 1, keepCheckpoints: 2 };
    const { server, config, getCalls } = await setUpRun({ hosted }, { sft });
    await run({ config });
    expect([...server.checkpointPaths]).toEqual(await listStatePaths(config.output));
    expect([...server.states.values()]).toEqual([4, 5]);
    expect(getCalls("save_weights").map(({ request }) => request.ttl_seconds)).toEqual(Array(5).fill(undefined));
    expect(getCalls("save_weights_external").map(({ request }) => request.ttl_seconds)).toEqual(
      Array(hosted ? 6 : 0).fill(86_400),
    );
  });

  test("a copy of a stopped run resumes after the original has pruned the checkpoint", async () => {
    const sft = { steps: 1, saveEvery: 1, keepCheckpoints: 1, schedule: "constant", warmup: 0 };
    const { server, config } = await setUpRun({ hosted }, { sft });
    await run({ config });
    const copy = join(await createTemporaryDirectory(), "copy");
    await cp(config.output, copy, { recursive: true });
    await run({ config, overrides: ["sft.steps=4"] });
    await run({ config: { ...config, output: copy }, overrides: ["sft.steps=2"] });
    expect([...server.states.values()]).toEqual([1, 4, 2]);
  });

  test("a failed save deletes its own state and keeps the previous one", async () => {
    const { server, config, getCalls } = await setUpRun(
      { hosted },
      { sft: { steps: 2, saveEvery: 1, keepCheckpoints: 1 } },
    );
    server.intercept = ({ path }, handle) =>
      getCalls("optim_step").length === 2 && /^download|^\/files/.test(path) ? { status: 403, body: {} } : handle();
    await expect(run({ config })).rejects.toThrow("could not be saved");
    expect([...server.states.values()]).toEqual([1]);
    expect([...server.checkpointPaths]).toEqual(await listStatePaths(config.output));
  });

  test("a tinker.json of release 0.1.0 is loaded", async () => {
    const { server, engine } = await setUpEngine({ hosted });
    const checkpoint = await createTemporaryDirectory();
    const path = "tinker://model_1/weights/dpwriter-1";
    await writeFile(join(checkpoint, "tinker.json"), `{"version": 1, "path": "${path}", "rank": 16}`);
    server.states.set(path, 7);
    const policy = await engine.openPolicy({ ...spec, checkpoint, resume: true });
    await trainOneStep(policy);
    expect(server.states.get((await readState(await saveToTemporaryDirectory(policy))).path)).toBe(8);
  });

  test("an engine works again once its server is back", async () => {
    const { server, engine } = await setUpEngine({ hosted }, { retries: 1 });
    async function startServer() {
      const restarted = await startSimulator({ model: spec.name, hosted, port: Number(new URL(server.url).port) });
      onTestFinished(restarted.close);
      return restarted;
    }
    server.close();
    await expect(engine.openPolicy(spec)).rejects.toThrow("cannot connect");

    const restarted = await startServer();
    const policy = await engine.openPolicy(spec);
    restarted.close();
    await expect(trainOneStep(policy)).rejects.toThrow("cannot connect");

    await startServer();
    expect(await trainOneStep(await engine.openPolicy(spec))).toEqual({ gradientNorm: 1, applied: true });
  });
});

test("a run resumes in a new session after the hosted service has ended its session", async () => {
  const { server, config, getCalls } = await setUpRun({ hosted: true }, { sft: { steps: 3, saveEvery: 2 } });
  server.intercept = (call, handle) =>
    getCalls("optim_step").indexOf(call) === 2 ? { status: 410, body: { detail: "Session has finished" } } : handle();
  await run({ config });
  expect(getCalls("create_session")).toHaveLength(2);
  expect([...server.states.values()]).toEqual([2, 3]);
});

test("closing a policy deletes the sampler weights that skyrl-jax has stored", async () => {
  const { server, engine } = await setUpEngine({ jax: true }, { server: "skyrl-jax" });
  const policy = await engine.openPolicy(spec);
  await policy.sample([REQUEST]);
  expect(server.checkpointPaths.size).toBe(1);
  await policy.close();
  expect(server.checkpointPaths.size).toBe(0);
});
