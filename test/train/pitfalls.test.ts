// Silent bugs known from other post-training tools, which span more than one module.

import { join } from "node:path";
import { expect, test } from "vitest";
import { grpo } from "../../src/method/algorithms/grpo.ts";
import { DEFAULT_ASPECTS } from "../../src/method/aspects.ts";
import { noSelector } from "../../src/method/selectors.ts";
import { loadRenderer } from "../../src/model/chat/renderer.ts";
import { loadTokenizer } from "../../src/model/tokenizer/tokenizer.ts";
import { score } from "../../src/registry/jobs.ts";
import { RolloutGenerator } from "../../src/rollout/generator.ts";
import { computeRolloutMetrics } from "../../src/train/rollout-metrics.ts";
import { generateRolloutGroup } from "../../src/train/rollouts.ts";
import { grpoUpdate } from "../../src/train/update.ts";
import { range } from "../../src/util/numbers.ts";
import {
  createRandomTokens,
  createSequence,
  createTinyFiles,
  flattenRows,
  getRelativeError,
  openTestEngine,
  openTestPolicy,
  readGradients,
} from "../engine/local/helpers.ts";
import { createTestDirectory, editJson } from "../model/scratch.ts";
import { writeTinyTokenizer } from "../model/tiny-tokenizer.ts";
import { writeTinyModel } from "../tiny-model.ts";

const prompt = { instruction: "Hi" };
const UPDATE = { clip: 0.2, klWeight: 0, aggregation: "token-mean", temperature: 1, passes: 1 } as const;

/** A renderer for a base model whose EOS is endoftext, and whose tokenizer has the first aspect's tags as special tokens. */
async function createRenderer(layout, aspectCount = 1) {
  const directory = createTestDirectory();
  const size = await writeTinyTokenizer(directory, { words: ["ab"] });
  const tags = ["<goal>", "</goal>"].map((content, i) => ({ id: size + i, content, special: true }));
  editJson(join(directory, "tokenizer.json"), (json) => json.added_tokens.push(...tags));
  editJson(join(directory, "tokenizer_config.json"), (json) => Object.assign(json, { eos_token: "<|endoftext|>" }));
  const format = { layout, aspects: DEFAULT_ASPECTS.slice(0, aspectCount) };
  return loadRenderer(directory, { format, addsTokens: true, date: "2025-01-01" });
}

/** A generator that samples the tokens that `reply` returns, up to the request's first stop token. */
function createGenerator(renderer, reply) {
  const createContinuation = (request, i) => {
    const replyTokens = reply(request, i);
    const end = replyTokens.findIndex((id) => request.stops.includes(id)) + 1;
    const tokens = replyTokens.slice(0, end || undefined);
    return { tokens, logprobs: tokens.map(() => -1), stop: end ? "stop" : "length" };
  };
  const sample = async (requests) =>
    requests.map((request) => request.seeds.map((_, i) => createContinuation(request, i)));
  return new RolloutGenerator({ sample }, renderer);
}

function generateGroup(generator, groupSize, score, branching?) {
  const rewardContext = { scorer: { score }, calibration: { scale: 1, offset: 0 }, method: grpo, preset: "default" };
  return generateRolloutGroup(generator, prompt, rewardContext, {
    groupSize,
    branching,
    temperature: 1,
    maxTokens: 99,
    seed: 0,
  });
}

/** The lengths of the sequences in each update. */
async function collectUpdates(groups, settings = {}) {
  const updates = [];
  let pending = [];
  const trainer = {
    logprobs: async (sequences) => sequences.map(({ trained }) => trained.map(() => -1)),
    async backward(sequences) {
      pending = [...pending, ...sequences.map(({ trained }) => trained.length)];
    },
    step: async () => ({ applied: updates.push(pending.splice(0)) > 0 }),
  };
  await grpoUpdate(trainer, groups, { ...UPDATE, ...settings }, {});
  return updates;
}

test("the end of turn and the base model's own EOS both end a draft", async () => {
  const renderer = await createRenderer("answer");
  const ends = ["<|im_end|>", "<|endoftext|>"].map((token) => renderer.tokenizer.idOf(token));
  const generator = createGenerator(renderer, (_, i) => [
    ...renderer.encode(["Story"]),
    ends[i],
    ...renderer.encode(["more"]),
  ]);
  const drafts = await generator.sample(prompt, 2, { temperature: 1, maxTokens: 99, seed: 0 });
  expect(drafts.map(({ answer, cut, problem }) => [answer, cut, problem])).toEqual(
    Array(2).fill(["Story", false, undefined]),
  );
});

test("tags that are the model's own special tokens reach the parser, and never the scorer", async () => {
  const renderer = await createRenderer("plan");
  expect(renderer.tokenizer.idOf("</goal>")).toBeLessThan(renderer.tokenizer.baseSize);
  const { tokens, trained } = renderer.example({ ...prompt, plan: { goal: "x" }, answer: "Story" });
  const scoredItems = [];
  const generator = createGenerator(renderer, () => tokens.slice(trained[0]));
  const { samples } = await generateGroup(generator, 1, async (items) => items.map((item) => scoredItems.push(item)));
  expect(samples).toMatchObject([{ plan: { goal: "x" }, answer: "Story", reward: 1 }]);
  expect(scoredItems).toEqual([{ prompt, answer: "Story" }]);
});

test("later aspects and the answer continue from the sampled ids, not from their text", async () => {
  const renderer = await createRenderer("plan", 2);
  const byteTokens = [...Buffer.from("ab")];
  expect(renderer.encode(["ab"])).toHaveLength(1);
  const prefixes = [];
  const generator = createGenerator(renderer, ({ prefix }) => {
    const closing = ["</goal>", "</info>", "</think>"][prefixes.push(prefix) - 1];
    return [...byteTokens, ...renderer.encode([{ tag: closing }, "Story"]), renderer.chat.endOfTurn];
  });
  await generateGroup(generator, 1, async () => [1], { branchFactor: 1, selector: noSelector, aspectTokens: 20 });
  expect(prefixes).toHaveLength(3);
  for (const i of [1, 2])
    expect(prefixes[i].slice(0, prefixes[i - 1].length + 2)).toEqual([...prefixes[i - 1], ...byteTokens]);
});

test("a sample that could not be scored is counted, and is in neither the mean nor the loss", async () => {
  const renderer = await createRenderer("answer");
  const generator = createGenerator(renderer, (_, i) => [
    ...renderer.encode(["x".repeat(i + 1)]),
    renderer.chat.endOfTurn,
  ]);
  const group = await generateGroup(generator, 3, async () => [0.9, undefined, 0.7]);
  const expectedMetrics = { unscored: 1 / 3, reward: expect.closeTo(0.8), reward_std: expect.closeTo(Math.sqrt(0.02)) };
  expect(computeRolloutMetrics([group], 10)).toMatchObject(expectedMetrics);
  expect(await collectUpdates([group.samples])).toEqual([[2, 4]]);
});

test("a last update with fewer groups than the others is applied too", async () => {
  const groups = [1, 2, 3].map((length) => [
    { advantage: 1, trace: { tokens: range(length + 1), trained: range(length, 1), logprobs: Array(length).fill(-1) } },
  ]);
  expect(await collectUpdates(groups, { promptsPerUpdate: 2 })).toEqual([[1, 2], [3]]);
});

test("the gradient through several chunks of logits is the sum of those that fit in one", async () => {
  const policy = await openTestPolicy(await createTinyFiles());
  const { tokens, trained } = createSequence(createRandomTokens(4), createRandomTokens(300, 1));
  const getWeight = (position: number) => Math.sin(position);
  const backward = (subset: number[]) => policy.backward([{ tokens, trained: subset }], (_, i) => getWeight(subset[i]));
  await backward(trained);
  const chunked = flattenRows(Object.values(await readGradients(policy)));
  for (const start of range(6)) await backward(trained.slice(50 * start, 50 * start + 50));
  expect(getRelativeError(flattenRows(Object.values(await readGradients(policy))), chunked)).toBeLessThan(1e-4);
});

test("a reward model whose pad is its end of turn reads its own template, and its scores do not depend on the batch", async () => {
  const config = { architectures: ["LlamaForSequenceClassification"], num_labels: 1, pad_token_id: 260 };
  const model = await writeTinyModel({ style: "llama3", config });
  const chat_template = "{% for m in messages %}{{ m.role[0] + m.content }}<|eot_id|>{% endfor %}";
  editJson(join(model, "tokenizer_config.json"), (json) =>
    Object.assign(json, { chat_template, pad_token: "<|eot_id|>" }),
  );
  const tokenizer = await loadTokenizer(model);
  const [bos, end] = ["<|begin_of_text|>", "<|eot_id|>"].map((token) => tokenizer.idOf(token));
  expect(end).toBe(config.pad_token_id);
  const direct = await (await openTestEngine()).openFrozen({ directory: model, tokenizer }, "score");
  // transformers reads the last token that is not the pad token.
  const [[expected]] = await direct.computeLastHiddenStates([
    [bos, ...Buffer.from("uHi"), end, ...Buffer.from("aRain")],
  ]);
  await direct.close();

  const items = ["Rain", "Rain, and then far more of it"].map((answer) => ({ prompt, answer }));
  for (const subset of [items.slice(0, 1), items]) {
    const [actual] = await score({ items: subset, quality: { type: "model", model }, local: { device: "cpu" } });
    expect(actual).toBeCloseTo(expected, 4);
  }
});
