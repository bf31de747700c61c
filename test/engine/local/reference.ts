// The models and results of test/fixtures/engine/make_tiny.py, which explains `noise` and the sketches.
import { readFileSync } from "node:fs";
import { rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { expect } from "vitest";
import { WEIGHTS_FILE } from "../../../src/engine/local/checkpoint.ts";
import type { Policy } from "../../../src/engine/types.ts";
import { MODEL_WEIGHTS_FILE, SHARD_INDEX_FILE, writeSafetensors } from "../../../src/model/safetensors/tensors.ts";
import { sftUpdate } from "../../../src/train/sft.ts";
import { range, splitIntoChunks } from "../../../src/util/numbers.ts";
import {
  createTinyFiles,
  type EngineSetup,
  FULL,
  flattenRows,
  getL2Distance,
  getRelativeError,
  openTestPolicy,
  readGradients,
  readPolicyWeights,
  readTensors,
  rewriteTensors,
  saveToTemporaryDirectory,
  TAGS,
} from "./helpers.ts";

export const readFixture = (name: string) =>
  JSON.parse(readFileSync(new URL(`../../fixtures/engine/${name}.json`, import.meta.url), "utf8"));

function computeHashes(name: string, count: number) {
  let [low, high] = [1, 0];
  for (const byte of Buffer.from(name)) {
    low = (low + byte) % 65521;
    high = (high + low) % 65521;
  }
  return new Uint32Array(count).map((_, i) => {
    let x = (Math.imul(i, 0x9e3779b1) + high * 65536 + low) >>> 0;
    x = Math.imul(x ^ (x >>> 16), 0x85ebca6b);
    x = Math.imul(x ^ (x >>> 13), 0xc2b2ae35);
    return x ^ (x >>> 16);
  });
}

function createNoise(name: string, count: number) {
  const center = name.includes("norm") ? 1 : 0;
  return Float32Array.from(computeHashes(name, count), (bits) => center + (bits / 2 ** 31 - 1) / 4);
}

/** Every tensor, and no other, is within `tolerance` of its reference, relative to the reference's norm. */
function expectSketches(actual: Record<string, Float32Array>, sketches: Record<string, number[]>, tolerance: number) {
  expect(Object.keys(actual).sort()).toEqual(Object.keys(sketches).sort());
  for (const [name, [norm, ...expected]] of Object.entries(sketches)) {
    const sums = expected.map(() => 0);
    for (const [i, bits] of computeHashes("sketch", actual[name].length).entries()) {
      sums[bits % sums.length] += bits >>> 31 ? -actual[name][i] : actual[name][i];
    }
    expect(getL2Distance(sums, expected) / norm, name).toBeLessThan(tolerance);
  }
}

const LETTERS = [..."abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"];

export function createReferenceFiles(config: { vocab_size: number }, tags = TAGS) {
  // A word of two letters adds two tokens to the 259.
  const words = range((config.vocab_size - 259) / 2).map((i) => LETTERS[Math.floor(i / 52)] + LETTERS[i % 52]);
  return createTinyFiles({ config, words, edit: (name, data) => data.set(createNoise(name, data.length)) }, tags);
}

async function shardWeights(directory: string) {
  const { tensors } = await readTensors(join(directory, MODEL_WEIGHTS_FILE));
  const weightMap: Record<string, string> = {};
  for (const [index, shardTensors] of splitIntoChunks(tensors, 13).entries()) {
    await writeSafetensors(join(directory, `model-${index}.safetensors`), shardTensors);
    for (const { name } of shardTensors) weightMap[name] = `model-${index}.safetensors`;
  }
  await writeFile(join(directory, SHARD_INDEX_FILE), JSON.stringify({ weight_map: weightMap }));
  await rm(join(directory, MODEL_WEIGHTS_FILE));
}

/** The base model, and a checkpoint whose adapter and tag rows are the reference's rather than random. */
async function prepareCheckpoint(name: string, mode: "lora" | "full") {
  const { config, tuning: lora } = readFixture(name);
  const { tokens, ...adapter } = lora;
  const files = await createReferenceFiles(config);
  if (name === "llama") await shardWeights(files.directory);
  const spec = { tuning: mode === "full" ? FULL : { mode, ...adapter }, trainedTokens: tokens };
  const checkpoint = await saveToTemporaryDirectory(await openTestPolicy(files, spec));
  const { size, baseSize } = files.tokenizer;
  await rewriteTensors(join(checkpoint, WEIGHTS_FILE), (tensors) => {
    for (const { name, shape, data } of tensors) {
      const getTagRows = () => createNoise(name.replace(/\.rows$/, ""), size * shape[1]).subarray(baseSize * shape[1]);
      if (name.includes("lora_")) data.set(createNoise(name, data.length));
      else if (name.endsWith(".rows")) data.set(getTagRows(), (tokens.length - TAGS.length) * shape[1]);
      else if (/embed_tokens|lm_head/.test(name)) data.set(getTagRows(), baseSize * shape[1]);
    }
    return tensors;
  });
  return { files, spec: { ...spec, checkpoint, reference: { checkpoint } } };
}

const prepared = new Map<string, Awaited<ReturnType<typeof prepareCheckpoint>>>();

export async function openReferencePolicy(name: string, mode: "lora" | "full", setup?: EngineSetup) {
  const { files, spec } = prepared.get(name + mode) ?? (await prepareCheckpoint(name, mode));
  prepared.set(name + mode, { files, spec });
  const fixture = readFixture(name);
  return { policy: await openTestPolicy(files, spec, setup), files, batch: fixture.batch, expected: fixture[mode] };
}

/** Relative errors. The random weights are large, which magnifies rounding well beyond a real model's. */
export const TOLERANCES = {
  f32: { logprobs: 1e-5, gradients: 1e-4 },
  f16: { logprobs: 1e-3, gradients: 0.015 },
  bf16: { logprobs: 8e-3, gradients: 0.1 },
  q8: { logprobs: 0.01, gradients: 0.15 },
  q4: { logprobs: 0.08, gradients: 0.9 },
};
/** Relative to the norm of a tensor's update, which is about a twentieth of its size. Adam magnifies the error of small gradients. */
const CHANGE_TOLERANCE = 1e-3;

export async function checkPass(
  name: string,
  mode: "lora" | "full",
  setup: EngineSetup = {},
  tolerance = TOLERANCES.f32,
) {
  const { policy, batch, expected } = await openReferencePolicy(name, mode, setup);
  const logprobs = batch.map(() => []);
  const gradient = (sequence, index, logprob) => {
    expect(logprobs[sequence][index]).toBeUndefined();
    logprobs[sequence][index] = logprob;
    return Math.cos(sequence + index);
  };
  await policy.backward(batch, gradient, { temperature: 0.7 });
  expect(getRelativeError(flattenRows(logprobs), flattenRows(expected.logprobs))).toBeLessThan(tolerance.logprobs);
  expectSketches(await readGradients(policy), expected.gradients, tolerance.gradients);
}

export async function checkChanges(policy: Policy, expected, train: () => Promise<void>) {
  const before = await readPolicyWeights(policy);
  await train();
  const after = Object.entries(await readPolicyWeights(policy));
  const changes = after.map(([name, data]) => [name, data.map((value, i) => value - before[name][i])]);
  expectSketches(Object.fromEntries(changes), expected.changes, CHANGE_TOLERANCE);
}

export async function checkSft(name: string, mode: "lora" | "full") {
  const { step } = readFixture("settings");
  const { policy, batch, expected } = await openReferencePolicy(name, mode);
  await checkChanges(policy, expected.sft, async () => {
    for (const i of range(3)) {
      const { loss, gradientNorm } = await sftUpdate(policy, batch, step);
      expect(loss).toBeCloseTo(expected.sft.losses[i], 4);
      expect(gradientNorm / expected.sft.norms[i]).toBeCloseTo(1, 4);
    }
  });
}
