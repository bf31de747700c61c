import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { afterAll, expect, onTestFinished } from "vitest";
import { OPTIMIZER_FILE, WEIGHTS_FILE } from "../../../src/engine/local/checkpoint.ts";
import { type LocalEngine, openLocalEngine } from "../../../src/engine/local/engine.ts";
import {
  type ExecutionLimits,
  executionLimitsSchema,
  type LocalSettings,
  localSchema,
} from "../../../src/engine/local/settings.ts";
import type { Continuation, Policy, PolicySpec, SampleRequest, Sequence, Step } from "../../../src/engine/types.ts";
import { openSafetensors, writeSafetensors } from "../../../src/model/safetensors/tensors.ts";
import { loadTokenizer } from "../../../src/model/tokenizer/tokenizer.ts";
import { deviceSchema } from "../../../src/util/device.ts";
import { dot, range, sum } from "../../../src/util/numbers.ts";
import { createRandom } from "../../../src/util/random.ts";
import { type TinyModelOptions, writeTinyModel } from "../../tiny-model.ts";

export const DEVICE = deviceSchema.parse(process.env.DPWRITER_TEST_DEVICE ?? "cpu");
export const BACKEND = localSchema.shape.backend.parse(process.env.DPWRITER_TEST_BACKEND);
export const USES_TORCH = BACKEND === "torch" || DEVICE.startsWith("cuda");
export const TAGS = ["<goal>", "</goal>"];
export const LORA = { mode: "lora", rank: 4, alpha: 8, targets: ["q_proj", "v_proj", "down_proj"] } as const;
export const FULL = { mode: "full" } as const;
export const STEP: Step = {
  learningRate: 0.01,
  tokenLearningRate: 0.01,
  betas: [0.9, 0.999],
  epsilon: 1e-8,
  weightDecay: 0,
  clipNorm: 0,
  divisor: 1,
};

const DEFAULT_LIMITS = { packTokens: 1024, keptTokens: 4096, maxLanes: 32, cacheTokens: 65536 };

const root = mkdtempSync(join(tmpdir(), "dpwriter-"));
afterAll(() => rmSync(root, { recursive: true, force: true }));

/** An empty directory, which is deleted after the test file. */
export const createDirectory = () => mkdtempSync(join(root, "part-"));

export async function createTinyFiles(options: TinyModelOptions = {}, tags = TAGS) {
  const directory = await writeTinyModel({ directory: createDirectory(), ...options });
  return { directory, name: directory, tokenizer: await loadTokenizer(directory, tags) };
}
export type Files = Awaited<ReturnType<typeof createTinyFiles>>;

export interface EngineSetup extends Partial<LocalSettings> {
  sizes?: Partial<ExecutionLimits>;
  engine?: LocalEngine;
}

export async function openTestEngine({ sizes, engine: existingEngine, ...settings }: EngineSetup = {}) {
  const engine =
    existingEngine ?? (await openLocalEngine({ device: DEVICE, backend: BACKEND, precision: "auto", ...settings }));
  engine.setLimits(executionLimitsSchema.parse({ ...DEFAULT_LIMITS, ...sizes }));
  return engine;
}

/** Closed when the test ends. */
export async function openTestPolicy(files: Files, spec: Partial<PolicySpec> = {}, setup: EngineSetup = {}) {
  const trainedTokens = range(TAGS.length + 1, files.tokenizer.baseSize - 1);
  const policy = await (await openTestEngine(setup)).openPolicy({
    ...files,
    tuning: LORA,
    trainedTokens,
    seed: 1,
    ...spec,
  });
  onTestFinished(() => policy.close());
  return policy;
}

export async function saveToTemporaryDirectory(policy: Policy) {
  const directory = createDirectory();
  await policy.save(directory);
  return directory;
}

export async function readTensors(path: string) {
  const file = await openSafetensors(path);
  const tensors = await Promise.all(
    file
      .listNames()
      .map(async (name) => ({ name, shape: file.getInfo(name).shape, data: await file.readFloat32(name) })),
  );
  await file.close();
  return { tensors, metadata: file.metadata };
}
export type StoredTensor = Awaited<ReturnType<typeof readTensors>>["tensors"][number];

export async function rewriteTensors(path: string, change: (tensors: StoredTensor[]) => StoredTensor[]) {
  const { tensors, metadata } = await readTensors(path);
  await writeSafetensors(path, change(tensors), metadata);
}

export async function readPolicyWeights(policy: Policy) {
  const { tensors } = await readTensors(join(await saveToTemporaryDirectory(policy), WEIGHTS_FILE));
  return Object.fromEntries(tensors.map(({ name, data }) => [name, data]));
}

/** Reads and clears the accumulated gradient: with β₁ = 0 it is the first moment, and a rate of 0 changes no weight. */
export async function readGradients(policy: Policy) {
  await policy.step({ ...STEP, learningRate: 0, tokenLearningRate: 0, betas: [0, 0] });
  const { tensors } = await readTensors(join(await saveToTemporaryDirectory(policy), OPTIMIZER_FILE));
  return Object.fromEntries(tensors.filter(({ name }) => name.startsWith("m.")).map((t) => [t.name.slice(2), t.data]));
}

export function createRandomTokens(length: number, seed: number | string = 0) {
  const random = createRandom(seed);
  return range(length).map(() => Math.floor(random() * 256));
}

export function createSequence(prompt: readonly number[], reply: readonly number[]): Sequence {
  return { tokens: [...prompt, ...reply], trained: range(reply.length, prompt.length) };
}

type Numbers = Float32Array | readonly number[];

export function getL2Distance(a: Numbers, b: Numbers) {
  if (a.length !== b.length) throw new Error(`Lengths differ: ${a.length} and ${b.length}`);
  return Math.sqrt(sum(Array.from(a, (value, i) => (value - b[i]) ** 2)));
}

export const getRelativeError = (actual: Numbers, expected: Numbers) =>
  getL2Distance(actual, expected) / Math.sqrt(dot(expected, expected));

export const flattenRows = (rows: readonly Numbers[]) => rows.flatMap((row) => [...row]);

/** The trainer has no cache, so a wrong, stale or missing KV cache entry causes a difference. */
export async function getMaxLogprobDifference(policy: Policy, request: SampleRequest, continuations: Continuation[]) {
  expect(continuations.map(({ logprobs }) => logprobs.length > 0)).toEqual(request.seeds.map(() => true));
  const sequences = continuations.map(({ tokens }) => createSequence(request.prefix, tokens));
  const trainerLogprobs = flattenRows(await policy.logprobs(sequences, { temperature: request.temperature || 1 }));
  return Math.max(
    ...continuations.flatMap(({ logprobs }) => logprobs).map((value, i) => Math.abs(value - trainerLogprobs[i])),
  );
}
