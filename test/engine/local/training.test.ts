import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { beforeAll, describe, expect, onTestFinished, test, vi } from "vitest";
import { Graph } from "../../../src/engine/local/backends/ggml/runtime/graph.ts";
import * as aten from "../../../src/engine/local/backends/torch/runtime/aten.ts";
import { computeGrpoLoss } from "../../../src/method/loss.ts";
import { loadChat } from "../../../src/model/chat/chat.ts";
import { sftUpdate } from "../../../src/train/sft.ts";
import { range, sum } from "../../../src/util/numbers.ts";
import {
  createRandomTokens,
  createSequence,
  createTinyFiles,
  DEVICE,
  type Files,
  FULL,
  flattenRows,
  getL2Distance,
  getRelativeError,
  LORA,
  openTestEngine,
  openTestPolicy,
  readGradients,
  readPolicyWeights,
  STEP,
  saveToTemporaryDirectory,
  USES_TORCH,
} from "./helpers.ts";

let files: Files;
beforeAll(async () => {
  files = await createTinyFiles();
});

const PROMPT = createRandomTokens(6, "prompt");
const BATCH = [2, 200].map((length) => createSequence(PROMPT, createRandomTokens(length, length)));
const REQUEST = { prefix: PROMPT, seeds: [1, 2], maxTokens: 6, stops: [], temperature: 1 };
const flattenTensors = (tensors: Record<string, Float32Array>) => flattenRows(Object.values(tensors));

test("both closing tokens are trained though they are the pad token, and nothing else is", async () => {
  const pad = files.tokenizer.idOf("<|endoftext|>");
  const batch = [3, 9].map((length) => createSequence(PROMPT, [...createRandomTokens(length - 1), pad]));
  const policy = await openTestPolicy(files);
  const calls = [];
  await policy.backward(batch, (sequence, index) => {
    calls.push([sequence, index]);
    return batch[sequence].tokens[PROMPT.length + index] === pad ? -1 : 0;
  });
  expect(calls).toEqual([...range(3).map((i) => [0, i]), ...range(9).map((i) => [1, i])]);
  const before = await policy.logprobs(batch);
  await policy.step(STEP);
  for (const [i, after] of (await policy.logprobs(batch)).entries())
    expect(after.at(-1)).toBeGreaterThan(before[i].at(-1));
});

test("an adapter trains a base model to stop at an end-of-turn token whose embedding is zero", async () => {
  const base = await createTinyFiles({ edit: (name, data) => name.includes("embed") && data.fill(0, 258 * 64) });
  await writeFile(join(base.directory, "generation_config.json"), '{"eos_token_id": 256}');
  const { stops, endOfTurn } = await loadChat(base.directory, base.tokenizer, { date: "2025-01-01" });
  expect(stops).toEqual([258, 256]);
  const policy = await openTestPolicy(base);
  const reply = [65, 66, endOfTurn];
  for (const _ of range(30)) await sftUpdate(policy, [createSequence(PROMPT, reply)], { ...STEP, learningRate: 0.03 });
  const [[actual]] = await policy.sample([{ ...REQUEST, seeds: [1], temperature: 0, stops }]);
  expect(actual).toMatchObject({ tokens: reply, stop: "stop" });
});

test("new tags get input and output rows that differ, train and survive a reload", async () => {
  const untied = await createTinyFiles({ paddingRowCount: 100, config: { tie_word_embeddings: false } });
  const batch = [createSequence(PROMPT, [259, 70, 260, 71])];
  const policy = await openTestPolicy(untied);
  const getTagRows = (weights) =>
    ["model.embed_tokens", "lm_head"].flatMap((embedding) =>
      [1, 2].map((i) => weights[`${embedding}.weight.rows`].slice(i * 64, i * 64 + 64)),
    );
  const before = getTagRows(await readPolicyWeights(policy));
  expect(new Set(before.map(String)).size).toBe(4);
  await sftUpdate(policy, batch, STEP);
  for (const [i, row] of getTagRows(await readPolicyWeights(policy)).entries())
    expect(getL2Distance(row, before[i])).toBeGreaterThan(0.01);
  const reloaded = await openTestPolicy(untied, { checkpoint: await saveToTemporaryDirectory(policy) });
  expect(await reloaded.logprobs(batch)).toEqual(await policy.logprobs(batch));
});

describe.each([LORA, FULL])("$mode", (tuning) => {
  test("rows without a token are never sampled and hold no probability", async () => {
    // Unused rows are large and of both signs, so one of them has the top logit.
    const edit = (name, data) => name.includes("embed") && data.fill(50, 259 * 64).fill(-50, 264 * 64);
    const policy = await openTestPolicy(await createTinyFiles({ paddingRowCount: 10, edit }), { tuning });
    const [samples] = await policy.sample([{ ...REQUEST, seeds: range(64), maxTokens: 1, temperature: 50 }]);
    expect(Math.max(...samples.map(({ tokens }) => tokens[0]))).toBeLessThan(261);
    const logprobs = flattenRows(await policy.logprobs(range(261).map((id) => createSequence([1], [id]))));
    expect(sum(logprobs.map(Math.exp))).toBeCloseTo(1, 4);
  });

  test("after an update, sampling equals a fresh load's", async () => {
    const policy = await openTestPolicy(files, { tuning, reference: {} });
    const before = await policy.sample([REQUEST]);
    const start = await policy.logprobs(BATCH);
    await sftUpdate(policy, BATCH, STEP);
    const after = await policy.sample([REQUEST]);
    await using fresh = await (await openTestEngine()).openSampler({
      ...files,
      checkpoint: await saveToTemporaryDirectory(policy),
    });
    expect(after).not.toEqual(before);
    expect(after).toEqual(await fresh.sample([REQUEST]));
    expect(await policy.logprobs(BATCH, { under: "reference" })).toEqual(start);
  });

  test("targets of 2 and 200 tokens give one gradient, in one pass or in two", async () => {
    const policy = await openTestPolicy(files, { tuning });
    await policy.backward(BATCH, () => -1);
    const together = flattenTensors(await readGradients(policy));
    for (const sequence of BATCH) await policy.backward([sequence], () => -1);
    expect(getRelativeError(flattenTensors(await readGradients(policy)), together)).toBeLessThan(1e-5);
  });

  test.each([Number.NaN, Number.POSITIVE_INFINITY])("a gradient of %d never reaches the weights", async (value) => {
    const policy = await openTestPolicy(files, { tuning });
    const clean = await openTestPolicy(files, { tuning });
    await policy.backward(BATCH, (_, index) => (index === 1 ? value : -1));
    expect((await policy.step(STEP)).applied).toBe(false);
    for (const trainee of [policy, clean]) await sftUpdate(trainee, BATCH, STEP);
    // CUDA adds the embedding's gradient atomically, in no fixed order.
    const tolerance = DEVICE.startsWith("cuda") ? 1e-5 : 0;
    expect(
      getL2Distance(flattenTensors(await readPolicyWeights(policy)), flattenTensors(await readPolicyWeights(clean))),
    ).toBeLessThanOrEqual(tolerance);
  });

  test("a pass that is aborted halfway leaves a zero gradient", async () => {
    const policy = await openTestPolicy(files, { tuning }, { sizes: { packTokens: 16 } });
    const controller = new AbortController();
    const gradient = (sequence) => {
      if (sequence === 1) controller.abort();
      return -1;
    };
    await expect(policy.backward(BATCH, gradient, { signal: controller.signal })).rejects.toThrow("aborted");
    expect((await policy.step(STEP)).gradientNorm).toBe(0);
  });
});

test("a token that is e¹⁰⁰ times likelier under the reference gives a finite step", async () => {
  const policy = await openTestPolicy(files);
  const gradient = (_, __, logprob) =>
    computeGrpoLoss(
      { logprob, oldLogprob: logprob, referenceLogprob: logprob + 100, advantage: 1 },
      { clip: 0.2, klWeight: 0.04 },
    ).gradient;
  // At this temperature most probabilities round to 0.
  await policy.backward(BATCH, gradient, { temperature: 0.005 });
  expect((await policy.step(STEP)).applied).toBe(true);
  expect(flattenTensors(await readPolicyWeights(policy)).every(Number.isFinite)).toBe(true);
});

test("steps far below bf16's precision accumulate in the master weights, also across a resume", async () => {
  const small = await createTinyFiles({
    config: { num_hidden_layers: 1 },
    edit: (name, data) => name.includes("up_proj") && data.fill(1, 0, 1),
  });
  const step = { ...STEP, learningRate: 1e-6, epsilon: 1e-20 };
  const steps = DEVICE === "cpu" ? 100 : 10;
  const batch = [createSequence([1], [2])];
  let checkpoint: string | undefined;
  for (const _ of range(2)) {
    const policy = await openTestPolicy(small, { tuning: FULL, checkpoint, resume: true }, { precision: "bf16" });
    for (const _ of range(steps / 2)) await sftUpdate(policy, batch, step);
    checkpoint = await saveToTemporaryDirectory(policy);
  }
  const weights = await readPolicyWeights(await openTestPolicy(small, { tuning: FULL, checkpoint }));
  const displacement = Math.abs(weights["model.layers.0.mlp.up_proj.weight"][0] - 1);
  expect(displacement / (steps * 1e-6)).toBeCloseTo(1, 0.8);
});

test("logits exist for a chunk of tokens at a time, so memory does not grow with tokens × vocabulary", async () => {
  const policy = await openTestPolicy(files, {}, { sizes: { packTokens: 1024 } });
  const softmax = USES_TORCH ? vi.spyOn(aten, "logSoftmaxInto") : vi.spyOn(Graph.prototype, "softmax");
  onTestFinished(() => softmax.mockRestore());
  await policy.backward(
    range(8).map((i) => createSequence([i], createRandomTokens(100, i))),
    () => -1,
  );
  const rows = softmax.mock.calls
    .map(([{ shape }]) => (USES_TORCH ? shape.toReversed() : shape))
    .filter(([width]) => width >= 261)
    .map((shape) => shape[1]);
  expect(sum(rows)).toBe(800);
  expect(Math.max(...rows)).toBeLessThanOrEqual(256);
});

test("on a sequence too long for attention's weights to be saved, the gradient predicts the change in loss", async () => {
  const policy = await openTestPolicy(files, { tuning: FULL });
  const request = { prefix: createRandomTokens(900), seeds: [0], maxTokens: 20, temperature: 1, stops: [] };
  const [[{ tokens, logprobs }]] = await policy.sample([request]);
  const batch = [createSequence(request.prefix, tokens)];
  // With so large an epsilon, AdamW's first step is plain gradient descent.
  const rate = 1e-4;
  const epsilon = 1e4;
  const step = { ...STEP, learningRate: rate * epsilon, epsilon, weightDecay: 0, clipNorm: 0 };
  const { loss, gradientNorm } = await sftUpdate(policy, batch, step);
  expect(loss).toBeCloseTo(-sum(logprobs) / 20, 3);
  const after = -sum(flattenRows(await policy.logprobs(batch))) / 20;
  expect((loss - after) / (rate * gradientNorm ** 2)).toBeCloseTo(1, 1.5);
});
