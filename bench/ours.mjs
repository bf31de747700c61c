// Our side of one workload, through the public API: node ours.mjs WORKLOAD_JSON, or "-" to read it from stdin.
// Prints one line of JSON.
import { json } from "node:stream/consumers";
import {
  advantagesOf,
  diversityReward,
  grpoUpdate,
  openEmbedder,
  openPolicy,
  openScorer,
  sftUpdate,
} from "../src/index.ts";
import { generateRolloutGroup } from "./branching.mjs";
import { createTokens, OPTIMIZER_OPTIONS } from "./workloads.mjs";

const GROUP_SIZE = 8;
/** Added to the salts of a warm-up's prompts, so that the prefix cache cannot serve the timed ones. */
const WARM_UP_SALT = 2500;

const workload = process.argv[2] === "-" ? await json(process.stdin) : JSON.parse(process.argv[2]);
const local = { device: workload.device ?? "cpu", threads: workload.threads, ...workload.local };
const openWorkloadPolicy = (options) => openPolicy({ model: workload.model, local, ...options });

const getTime = () => performance.timeOrigin + performance.now();

/**
 * `typescript` is the fraction of the time in which the main thread was busy, outside the kernels.
 * `startTime` and `endTime` are Unix times in milliseconds.
 */
async function timeAction(action) {
  const startTime = getTime();
  const startUtilization = performance.eventLoopUtilization();
  await action();
  const endTime = getTime();
  const typescript = performance.eventLoopUtilization(startUtilization).utilization;
  return { seconds: (endTime - startTime) / 1000, typescript, startTime, endTime };
}

/** Times `run(work, firstSalt)`, after one call with the changes in `work.warmUp` if the workload has any. */
async function timeAfterWarmUp(run) {
  if (workload.warmUp) await run({ ...workload, ...workload.warmUp }, WARM_UP_SALT);
  return timeAction(() => run(workload, 0));
}

function createSequence(length, prompt, salt) {
  const trained = Array.from({ length: length - prompt }, (_, i) => prompt + 1 + i);
  return { tokens: createTokens(length + 1, salt), trained };
}

const sampleFirstToken = (policy, prefix) =>
  policy.sample([{ prefix, seeds: [0], maxTokens: 1, temperature: 1, stops: [] }]);

const getTuning = () => ({ mode: workload.full ? "full" : "lora" });

/** At least openPolicy's default. */
const getMaxRolloutLength = () =>
  Math.max(1024, workload.promptTokens + workload.aspects * workload.aspectTokens + Math.max(...workload.finish));

const generateGroups = (policy, sizes, firstSalt) =>
  Promise.all(
    Array.from({ length: sizes.prompts }, (_, i) =>
      generateRolloutGroup(policy, createTokens(sizes.promptTokens, firstSalt + i), sizes),
    ),
  );

/** Waits for an optimizer step's kernels, which may still be queued when the step returns. */
async function finishUpdate(policy, { applied }) {
  if (!applied) throw new Error("The optimizer step was skipped: the gradient is not finite");
  if (workload.warmUp) await policy.logprobs([createSequence(1, 0)]);
}

/** Decodes `sequenceCount` sequences, in groups that share a prefix, and times the steps in which all are active. */
async function timeDecodeSteps(policy, { sequenceCount, prefixTokens }, firstSalt) {
  const groupCount = sequenceCount / GROUP_SIZE;
  const tokenTimes = Array.from({ length: sequenceCount }, () => []);
  await policy.sample(
    Array.from({ length: groupCount }, (_, group) => ({
      prefix: createTokens(prefixTokens, firstSalt + group),
      seeds: Array.from({ length: GROUP_SIZE }, (_, index) => group * GROUP_SIZE + index),
      maxTokens: workload.newTokens,
      temperature: 1,
      stops: [],
      onToken: (index) => tokenTimes[group * GROUP_SIZE + index].push(getTime()),
    })),
  );
  const lastStartTime = Math.max(...tokenTimes.map((times) => times[0]));
  const [firstToFinish] = tokenTimes.toSorted((a, b) => a.at(-1) - b.at(-1));
  const stepTimes = firstToFinish.filter((time) => time > lastStartTime);
  if (stepTimes.length < 2) throw new Error(`The sampler never decoded all ${sequenceCount} sequences in one batch`);
  const startTime = stepTimes[0];
  const endTime = stepTimes.at(-1);
  const generatedAtMidpoint = tokenTimes.flat().filter((time) => time <= (startTime + endTime) / 2).length;
  return {
    stepSeconds: (endTime - startTime) / 1000 / (stepTimes.length - 1),
    kvTokenCount: groupCount * prefixTokens + generatedAtMidpoint,
    startTime,
    endTime,
  };
}

/** A group's traces with their advantages. Without a `scorer`, the qualities are constants. */
async function rewardGroup(traces, tokenizer, scorer) {
  const prompt = { instruction: scorer ? tokenizer.decode(traces[0].tokens.slice(0, workload.promptTokens)) : "" };
  const answers = traces.map((trace) => tokenizer.decode(trace.tokens.slice(workload.promptTokens)));
  const scores = scorer
    ? await scoreItems(
        scorer,
        answers.map((answer) => ({ prompt, answer })),
      )
    : [...answers.keys()];
  const rewards = diversityReward(
    { prompt, samples: answers.map((answer, i) => ({ answer, quality: 11 + scores[i] })), broken: [] },
    { preset: "default", diversityWeight: 0.6, threshold: 10 },
  );
  const advantages = advantagesOf(rewards.map(({ reward }) => reward));
  return traces.map((trace, i) => ({ trace, advantage: advantages[i] }));
}

const openRewardModel = (model) => openScorer({ quality: { type: "model", model }, local });

async function scoreItems(scorer, items) {
  const scores = await scorer.score(items);
  if (scores.includes(undefined)) throw new Error(`The scorer gave no score for item ${scores.indexOf(undefined)}`);
  return scores;
}

const RUNNERS = {
  async rollout() {
    const { policy } = await openWorkloadPolicy({ train: false, longest: getMaxRolloutLength() });
    await sampleFirstToken(policy, createTokens(64, 99));
    return timeAfterWarmUp((sizes, firstSalt) => generateGroups(policy, sizes, firstSalt));
  },

  async decode() {
    const longest = Math.max(...workload.cases.map(({ prefixTokens }) => prefixTokens)) + workload.newTokens;
    const { policy } = await openWorkloadPolicy({ train: false, longest });
    const cases = [];
    for (const [index, decodeCase] of workload.cases.entries()) {
      await timeDecodeSteps(policy, decodeCase, WARM_UP_SALT + 100 * index);
      cases.push(await timeDecodeSteps(policy, decodeCase, 100 * index));
    }
    return { cases };
  },

  async sft() {
    const { policy } = await openWorkloadPolicy({ tuning: getTuning(), longest: workload.tokens + 1 });
    if (!workload.warmUp) await sftUpdate(policy, [createSequence(512, 0)], OPTIMIZER_OPTIONS);
    return timeAfterWarmUp(async ({ steps, sequenceCount = 1 }, firstSalt) => {
      const batch = Array.from({ length: sequenceCount }, (_, i) =>
        createSequence(workload.tokens, workload.promptTokens, firstSalt + i),
      );
      let result;
      for (let step = 0; step < steps; step++) result = await sftUpdate(policy, batch, OPTIMIZER_OPTIONS);
      await finishUpdate(policy, result);
    });
  },

  async rl() {
    // The policy plans for the memory that is free, so the reward model has to be loaded first.
    const scorer = workload.rewardModel && (await openRewardModel(workload.rewardModel));
    const { policy, renderer } = await openWorkloadPolicy({
      reference: true,
      tuning: getTuning(),
      longest: getMaxRolloutLength(),
    });
    const settings = { clip: 0.2, klWeight: 0.04, aggregation: "token-mean", temperature: 1, passes: 1 };
    const phaseSeconds = {};
    async function runPhase(name, action) {
      const startTime = getTime();
      const value = await action();
      phaseSeconds[name] = (getTime() - startTime) / 1000;
      return value;
    }
    const result = await timeAfterWarmUp(async (sizes, firstSalt) => {
      const traceGroups = await runPhase("rollout", () => generateGroups(policy, sizes, firstSalt));
      const groups = await runPhase("scoring", () =>
        Promise.all(traceGroups.map((traces) => rewardGroup(traces, renderer.tokenizer, scorer))),
      );
      await runPhase("update", async () =>
        finishUpdate(policy, await grpoUpdate(policy, groups, settings, OPTIMIZER_OPTIONS)),
      );
    });
    return { ...result, phaseSeconds };
  },

  async "score-batch"() {
    const scorer = await openRewardModel(workload.model);
    return timeAfterWarmUp(({ items }) => scoreItems(scorer, items));
  },

  async score() {
    const scorer = await openRewardModel(workload.model);
    // The chat template adds 33 tokens.
    const items = workload.lengths.map((length) => ({
      prompt: { instruction: `${length}` },
      answer: " rain".repeat(length - 33),
    }));
    await scorer.score(items.slice(0, 1));
    return timeAction(async () => {
      for (const item of items) await scorer.score([item]);
    });
  },

  async embed() {
    const embedder = await openEmbedder({ embedder: workload.model, local });
    if (!workload.warmUp) await embedder.embed(workload.texts.slice(0, 4));
    return timeAfterWarmUp(({ texts }) => embedder.embed(texts));
  },

  async "first-token"() {
    const { policy } = await openWorkloadPolicy({ train: false });
    const result = await timeAction(() => sampleFirstToken(policy, createTokens(workload.promptTokens)));
    return workload.cold ? { seconds: Date.now() / 1000 - Number(process.env.BENCH_STARTED) } : result;
  },

  async large() {
    const { policy } = await openWorkloadPolicy({ reference: true, longest: workload.tokens + 1 });
    return timeAction(async () => {
      await generateRolloutGroup(policy, createTokens(workload.promptTokens), workload);
      await sftUpdate(policy, [createSequence(workload.tokens, 1024)], OPTIMIZER_OPTIONS);
    });
  },
};

console.log(JSON.stringify(await RUNNERS[workload.kind]()));
