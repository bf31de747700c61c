// The cluster engine against a real SkyRL server, with the local engine as the reference.

import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { afterAll, describe, expect, test, vi } from "vitest";
import { TinkerEngine } from "../../src/engine/tinker/engine.ts";
import { tinkerSchema } from "../../src/engine/tinker/settings.ts";
import type { Engine, Policy } from "../../src/engine/types.ts";
import { createDpwriter } from "../../src/method/algorithms/dpwriter.ts";
import { UNCALIBRATED } from "../../src/method/calibration.ts";
import { ngramSelector } from "../../src/method/selectors.ts";
import { findCheckpoint } from "../../src/model/checkpoint/metadata.ts";
import { openSafetensors } from "../../src/model/safetensors/tensors.ts";
import { run } from "../../src/pipeline/run.ts";
import { ModelRegistry } from "../../src/registry/model-registry.ts";
import { createFunctionScorer } from "../../src/registry/scorers.ts";
import { computeRolloutMetrics } from "../../src/train/rollout-metrics.ts";
import { generateRolloutGroup } from "../../src/train/rollouts.ts";
import { sftUpdate } from "../../src/train/sft.ts";
import { grpoUpdate } from "../../src/train/update.ts";
import { dot, range } from "../../src/util/numbers.ts";
import {
  createPolicySpec,
  describeConformance,
  getMaxDifference,
  SEQUENCES,
  STEP,
  saveToTemporaryDirectory,
  trainOneStep,
} from "../engine/conformance.ts";
import { expectError } from "../expect-error.ts";
import { createTemporaryDirectory, writeTinyModel } from "../tiny-model.ts";
import { createTinyConfig, TINY_EXAMPLES, TINY_PROMPTS, tinyQuality } from "../tiny-task.ts";
import { startSkyRl } from "./server.ts";

const ASPECTS = ["goal", "info"].map((tag) => ({ tag, label: tag, description: `The ${tag}.` }));
const words = JSON.stringify([TINY_EXAMPLES, "think user assistant"]).match(/[a-z]+/g) as string[];
const model = await writeTinyModel({
  config: { model_type: "qwen3", architectures: ["Qwen3ForCausalLM"], dtype: "float32", rope_theta: 10_000 },
  words: [...new Set(words)],
  edit: (name, data) => name.endsWith("model.norm.weight") && data.fill(3),
});
const server = await startSkyRl(model);
const settings = { url: server.url, server: "skyrl-jax", backoffSeconds: 0.25 };
const engine = new TinkerEngine(tinkerSchema.parse(settings));
const registry = new ModelRegistry({ local: { device: "cpu", threads: 1 } });
const local = await registry.getLocalEngine();
const spec = await createPolicySpec(model);
afterAll(() => Promise.all([engine.close(), registry.close(), server.kill()]));

describeConformance("SkyRL", () => ({ engine, spec }));

test("rejects the wrong profile and the wrong model", async () => {
  for (const [overrides, code, value] of [
    [{ server: "skyrl-megatron" }, "ERR_INVALID_SETTING", "skyrl-jax"],
    [{ model: "Qwen/Qwen3-4B" }, "ERR_SERVER_SETUP", "Qwen/Qwen3-4B"],
  ] as const) {
    const other = new TinkerEngine(tinkerSchema.parse({ ...settings, ...overrides }));
    await expectError(
      other.openPolicy(spec).finally(() => other.close()),
      code,
      value,
    );
  }
});

test("deleting a checkpoint's state leaves the others loadable", async () => {
  const policy = await engine.openPolicy(spec);
  const deleted = await saveToTemporaryDirectory(policy);
  const kept = await saveToTemporaryDirectory(policy);
  await policy.deleteRemoteState(deleted);
  await policy.close();
  await expectError(engine.openPolicy({ ...spec, checkpoint: deleted }), "ERR_SERVER_SETUP", "Checkpoint not found");
  await (await engine.openPolicy({ ...spec, checkpoint: kept, resume: true })).close();
});

describe("on the same weights as the local engine", () => {
  // With no momentum and a huge epsilon, Adam moves each weight by minus its gradient.
  const DESCENT = { ...STEP, betas: [0, 0], epsilon: 1e4, learningRate: 1e4 * 0.05 } as const;
  let checkpointsPromise: Promise<string[]> | undefined;

  /** Returns a reference checkpoint, and a policy checkpoint one step later. */
  async function makeCheckpoints() {
    const policy = await engine.openPolicy(spec);
    const checkpoints = [];
    for (const _ of range(2)) {
      await trainOneStep(policy);
      checkpoints.push(await saveToTemporaryDirectory(policy));
    }
    await policy.close();
    return checkpoints;
  }

  async function runOnBothEngines<T>(action: (policy: Policy, checkpoint: string) => Promise<T>) {
    checkpointsPromise ??= makeCheckpoints();
    const [reference, checkpoint] = await checkpointsPromise;
    const results = [];
    for (const testedEngine of [engine, local] as Engine[]) {
      const policy = await testedEngine.openPolicy({ ...spec, checkpoint, reference: { checkpoint: reference } });
      results.push(await action(policy, checkpoint).finally(() => policy.close()));
    }
    return results;
  }

  /** The server gives q, k and v one A, and gate and up another, so those gradients differ by design. */
  async function readWeights(directory: string) {
    const file = await openSafetensors(join(directory, "weights.safetensors"));
    const names = file.listNames().filter((name) => /lora_B|(o|down)_proj/.test(name));
    const tensors = await Promise.all(names.sort().map((name) => file.readFloat32(name)));
    await file.close();
    return tensors.flatMap((values) => [...values]);
  }

  async function expectSameGradient(name: string, update: (policy: Policy) => Promise<{ loss: number }>) {
    const [remoteResult, localResult] = await runOnBothEngines(async (policy, checkpoint) => {
      const { loss } = await update(policy);
      const before = await readWeights(checkpoint);
      return {
        loss,
        change: (await readWeights(await saveToTemporaryDirectory(policy))).map((value, i) => value - before[i]),
      };
    });
    const [remoteNorm, localNorm] = [remoteResult, localResult].map(({ change }) => Math.sqrt(dot(change, change)));
    const cosine = dot(remoteResult.change, localResult.change) / (remoteNorm * localNorm);
    console.log(`${name}: cosine ${cosine}, ratio of norms ${remoteNorm / localNorm}`);
    expect(remoteResult.loss).toBeCloseTo(localResult.loss, 3);
    expect(cosine).toBeGreaterThan(0.9999);
    expect(remoteNorm / localNorm).toBeCloseTo(1, 3);
  }

  test("log-probabilities match", async () => {
    const [remoteResult, localResult] = await runOnBothEngines((policy) => policy.logprobs(SEQUENCES));
    console.log(`log-probabilities: at most ${getMaxDifference(remoteResult, localResult)} apart`);
    expect(getMaxDifference(remoteResult, localResult)).toBeLessThan(1e-3);
  });

  test("the gradient of an SFT step matches", () =>
    expectSameGradient("SFT", (policy) => sftUpdate(policy, SEQUENCES, DESCENT)));

  test("the gradient of a GRPO step with KL matches", () => {
    const group = SEQUENCES.map((sequence, i) => ({
      trace: { ...sequence, logprobs: sequence.trained.map(() => 0) },
      advantage: [0.7, -1.2][i],
    }));
    const update = { clip: 0.2, klWeight: 0.5, aggregation: "token-mean", temperature: 1, passes: 1 } as const;
    return expectSameGradient("GRPO", (policy) => grpoUpdate(policy, [group], update, DESCENT));
  });
});

test("a cold start and DPWriter survive a kill of the client and of the server, raise the reward, and write locally", async () => {
  const config = await createTinyConfig({
    model,
    engine: "tinker",
    tinker: settings,
    format: { layout: "plan", aspects: ASPECTS },
    limits: { responseTokens: 64 },
    sft: { steps: 100, saveEvery: 20, tokenLearningRate: undefined },
    rl: { steps: 12, promptsPerStep: 8, saveEvery: 2, learningRate: 3e-4, branching: { aspectTokens: 16 } },
  });
  const file = join(await createTemporaryDirectory(), "config.json");
  await writeFile(file, JSON.stringify(config));

  const cli = join(import.meta.dirname, "../../src/cli/main.ts");
  const client = spawn(process.execPath, [cli, "run", file], { stdio: ["ignore", "ignore", "inherit"] });
  const exited = once(client, "exit");
  const hasCheckpointOrExited = async () => client.exitCode !== null || (await findCheckpoint(config.output));
  await vi.waitUntil(hasCheckpointOrExited, { timeout: 900_000, interval: 200 });
  client.kill("SIGKILL");
  expect(await exited).toEqual([null, "SIGKILL"]);

  const messages: string[] = [];
  let restarted: Promise<void> | undefined;
  await run({
    config: file,
    onProgress(event) {
      if (event.type !== "progress") messages.push(event.message);
      else if (event.task === "RL" && event.done === 3) restarted ??= server.kill().then(server.start);
    },
  }).finally(() => restarted);
  expect(messages).toContain("Cold start: resuming after step 20");
  expect(messages).toContain("RL: resuming after step 2");

  const lines = (await readFile(join(config.output, "rl/metrics.jsonl"), "utf8")).trim().split("\n");
  const rows = lines.map((line) => JSON.parse(line)).filter(({ step }) => step);
  expect(rows.map(({ step }) => step)).toEqual(range(12, 1));
  expect(rows[11].kl).toBeGreaterThan(0);

  // A step's own samples are too few to show a trend, so both checkpoints write many more, with no server.
  await server.kill();
  const method = createDpwriter({ preset: "default", diversityWeight: 0.6, threshold: 10 });
  const scorer = createFunctionScorer("tiny", tinyQuality);
  const rewarding = { scorer, method, calibration: UNCALIBRATED, preset: "default" } as const;
  const branching = { branchFactor: 8, aspectTokens: 16, selector: ngramSelector };
  async function measureReward(trained: string) {
    const { writer } = await registry.openGenerator(trained);
    const generateGroup = (seed: number) => {
      const prompt = { instruction: TINY_PROMPTS[seed % TINY_PROMPTS.length] };
      return generateRolloutGroup(writer, prompt, rewarding, {
        groupSize: 4,
        branching,
        temperature: 1,
        maxTokens: 64,
        seed,
      });
    };
    return computeRolloutMetrics(await Promise.all(range(128).map(generateGroup)), 10);
  }
  const adapter = join(await createTemporaryDirectory(), "adapter");
  execFileSync(process.execPath, [cli, "export", config.output, "--format", "peft", "--output", adapter]);
  const before = await measureReward(join(config.output, "sft"));
  const after = await measureReward(adapter);
  console.log(`reward: ${before.reward} before RL, ${after.reward} after; well formed: ${after.well_formed}`);
  expect(after.reward).toBeGreaterThan(before.reward + 1);
  expect(after.well_formed).toBeGreaterThan(0.8);
});
